"""Real nats-servers on free loopback ports, which can be killed and started again."""

import asyncio
import contextlib
import json
import shutil
import signal
import socket
import subprocess

from tests.support import require, unavailable, wait_until


class NatsServer:
    def __init__(self, folder, config="", jetstream=True, limits=""):
        """`limits` goes into the configuration's `jetstream` block."""
        require("nats")
        self._program = shutil.which("nats-server") or shutil.which("nats-server", path="/usr/sbin")
        if self._program is None:
            unavailable("needs the program nats-server")
        folder.mkdir(exist_ok=True)
        self._folder, self.store = folder, folder / "store"
        self._config = config
        self._jetstream = f'jetstream {{ store_dir: "{self.store}"\n{limits} }}' * jetstream
        self.port = -1  # the server picks one
        self.start()

    @property
    def url(self):
        return f"nats://127.0.0.1:{self.port}"

    def url_for(self, login):
        return self.url.replace("//", f"//{login}@")

    def _write_config(self):
        path, address = self._folder / "nats.conf", f"host: 127.0.0.1\nport: {self.port}"
        path.write_text(f"{address}\n{self._config}\n{self._jetstream}\n", "utf-8")
        return path

    def reload(self, config):
        """Change the configuration of the running server."""
        self._config, log = config, self._folder / "log"
        reloads = log.read_text().count("Reloaded server configuration")
        self._write_config()
        self.process.send_signal(signal.SIGHUP)
        wait_until(lambda: log.read_text().count("Reloaded server configuration") > reloads)

    def restart_without_jetstream(self):
        self.kill()
        self._jetstream = ""
        self.start()

    def start(self):
        config = self._write_config()
        command = [self._program, "-c", config, "--ports_file_dir", self._folder]
        self.process = subprocess.Popen([*command, "-l", self._folder / "log"])
        self.port = wait_until(self._announced_port)

    def _announced_port(self):
        assert self.process.poll() is None, "nats-server exited"
        for path in self._folder.glob(f"*_{self.process.pid}.ports"):
            if text := path.read_text():
                return int(json.loads(text)["nats"][0].rpartition(":")[2])

    def kill(self):
        self.process.kill()
        self.process.wait()

    def jetstream(self, work, login=None):
        """The result of `await work(js)` on a connection of its own."""

        async def connected():
            client = await require("nats").connect(self.url_for(login) if login else self.url)
            try:
                return await work(client.jetstream())
            finally:
                await client.close()

        return asyncio.run(connected())

    def stream(self, name="chat", login=None):
        return self.jetstream(lambda js: js.stream_info(f"pyobserver_{name}"), login)


def start_cluster(start_server):
    """Three servers by their names. They may still be electing a leader."""
    with contextlib.ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(3)]
        ports = [one.getsockname()[1] for one in sockets]
    routes = ", ".join(f'"nats://127.0.0.1:{port}"' for port in ports)
    cluster = "cluster {{ name: three, listen: 127.0.0.1:{}, routes: [{}] }}"
    return {
        name: start_server(f"server_name: {name}\n{cluster.format(port, routes)}")
        for name, port in zip("abc", ports, strict=True)
    }
