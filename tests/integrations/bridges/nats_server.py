"""A real nats-server on a free loopback port, which can be killed and started again."""

import asyncio
import json
import shutil
import subprocess

from tests.support import require, unavailable, wait_until


class NatsServer:
    def __init__(self, folder, config="", jetstream=True):
        require("nats")
        self._program = shutil.which("nats-server") or shutil.which("nats-server", path="/usr/sbin")
        if self._program is None:
            unavailable("needs the program nats-server")
        folder.mkdir(exist_ok=True)
        self._folder, self.store = folder, folder / "store"
        self._config = config + (f'\njetstream {{ store_dir: "{self.store}" }}' * jetstream)
        self.port = -1  # the server picks one
        self.start()

    @property
    def url(self):
        return f"nats://127.0.0.1:{self.port}"

    def start(self):
        config = self._folder / "nats.conf"
        config.write_text(f"host: 127.0.0.1\nport: {self.port}\n{self._config}\n")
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

    def jetstream(self, work):
        """The result of `await work(js)` on a connection of its own."""

        async def connected():
            client = await require("nats").connect(self.url)
            try:
                return await work(client.jetstream())
            finally:
                await client.close()

        return asyncio.run(connected())

    def stream(self, name="chat"):
        return self.jetstream(lambda js: js.stream_info(f"pyobserver_{name}"))
