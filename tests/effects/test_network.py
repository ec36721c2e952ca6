"""The network guard. Nothing leaves: tests raise audit events, or have a network of their own."""

import contextlib
import re
import shutil
import socket
import subprocess
import sys

import pytest

from pyobserver.effects import Cassette

# This gives loopback a second address, as the only other host that there is.
OWN_NETWORK = """
    import asyncio, contextlib, fcntl, http.server, socket, struct, pytest
    from socket import gethostbyname

    FAR, NAME = "192.0.2.1", "far.test"
    with socket.socket() as sock:
        fcntl.ioctl(sock, 0x8914, struct.pack("16sH22x", b"lo", 1))  # SIOCSIFFLAGS, IFF_UP
        address = struct.pack("16sHH4s16x", b"lo:1", socket.AF_INET, 0, socket.inet_aton(FAR))
        fcntl.ioctl(sock, 0x8916, address)  # SIOCSIFADDR

    def by_asyncio(address):
        async def connect():
            (await asyncio.open_connection(*address))[1].close()
        asyncio.run(connect())

    def by_socket(address):
        with socket.socket() as sock:
            sock.connect(address)

    def by_helper(address):
        socket.create_connection(address).close()

    @pytest.fixture(params=[by_asyncio, by_socket, by_helper])
    def reaches(request):
        def reaches(host):
            with contextlib.suppress(Exception):
                request.param((host, 8000))
                listener.accept()[0].close()
                return True
            return False
        with socket.create_server(("", 8000)) as listener:
            yield reaches

    blocking = pytest.mark.cassette(block_network=True)

    @pytest.mark.parametrize("host", [FAR, NAME])
    def test_warned(cassette, reaches, host):
        assert reaches(host)

    @blocking
    @pytest.mark.parametrize("host", [FAR, NAME])
    def test_refused(cassette, reaches, host):
        print("reached:", reaches(host))

    @blocking
    @pytest.mark.parametrize("try_it", [
        lambda: gethostbyname(NAME),
        lambda: socket.gethostbyaddr(FAR),
        lambda: socket.getnameinfo((FAR, 80), 0),
        lambda: socket.socket(type=socket.SOCK_DGRAM).sendto(b"x", (NAME, 9)),
    ])
    def test_refused_too(cassette, try_it):
        with contextlib.suppress(Exception):
            print("reached:", bool(try_it()))

    @blocking
    @pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
    def test_loopback(cassette, reaches, host):
        http.server.HTTPServer(("", 0), None).server_close()
        assert reaches(host)

    @blocking
    @pytest.mark.parametrize("host", [
        pytest.param(one, marks=pytest.mark.cassette(allow_hosts=[one])) for one in (FAR, NAME)
    ])
    def test_allowed(cassette, reaches, host):
        assert reaches(host)

    def test_without_the_fixture(reaches):
        assert reaches(NAME)
"""
ANNOUNCING = """
    import contextlib, sys, pytest

    def look_up():
        with contextlib.suppress(OSError):
            sys.audit("socket.getaddrinfo", "far.test", 443, 0, 0, 0)

    def test_warned(cassette):
        look_up()

    @pytest.mark.cassette(block_network=True)
    def test_refused(cassette):
        look_up()

    @pytest.mark.cassette(block_network=True)
    def test_refused_without_asking_for_the_fixture():
        look_up()
"""


@pytest.fixture
def own_network(tmp_path):
    """A prefix for a command that is to have no route and no name server, only a hosts file."""
    (tmp_path / "hosts").write_text(
        f"127.0.0.1 localhost {socket.gethostname()}\n192.0.2.1 far.test\n"
    )
    # The sockets of name caches, which would ask on our behalf, are under /run.
    setup = 'mount --bind "$0" /etc/hosts && mount -t tmpfs none /run && exec "$@"'
    prefix = ["unshare", "-rnm", "sh", "-c", setup, tmp_path / "hosts"]
    if not shutil.which("unshare") or subprocess.run([*prefix, "true"]).returncode:
        pytest.skip("needs user namespaces")
    return prefix


def test_real_connections_are_warned_of_refused_or_allowed(run_pytest, own_network):
    output = run_pytest(OWN_NETWORK, inside=own_network)
    assert "10 failed, 21 passed, 6 warnings" in output, output
    assert set(re.findall(r"^FAILED \S+::(\w+)", output, re.M)) == {
        "test_refused",
        "test_refused_too",
    }
    assert "reached: True" not in output
    assert "block_network refused a connection to 192.0.2.1:8000" in output
    assert "network with a look-up of far.test, a connection to 192.0.2.1:8000" in output


def test_a_swallowed_refusal_fails_the_test_and_recording_is_free(run_pytest):
    replaying = run_pytest(ANNOUNCING)
    assert "2 failed, 1 passed, 1 warning" in replaying
    assert "block_network refused a look-up of far.test" in replaying
    assert "3 passed in" in run_pytest(ANNOUNCING, "--pyobserver-record")


def announce(host):
    with socket.socket() as sock:
        sys.audit("socket.connect", sock, (host, 443))


def test_leaving_a_cassette_raises_the_refusal_and_ends_the_guard(tmp_path):
    before = socket.getaddrinfo, socket.socket.connect
    with (
        pytest.raises(PermissionError, match=r"a connection to \[2001:db8::1\]:443"),
        Cassette(tmp_path / "none.jsonl", block_network=True),
        contextlib.suppress(OSError),
    ):
        announce("2001:db8::1")
    announce("2001:db8::1")
    assert (socket.getaddrinfo, socket.socket.connect) == before


def test_loopback_and_allowed_hosts_pass_in_any_spelling(tmp_path):
    with Cassette(tmp_path / "c", block_network=True, allow_hosts=["Far.test", "2001:db8:0::1"]):
        for host in "127.8.0.1", "::1", "::ffff:127.0.0.1", "0.0.0.0", b"far.test.", "2001:DB8::1":
            announce(host)
    with pytest.raises(PermissionError), Cassette(tmp_path / "c", block_network=True):
        announce("localhost.far.test")


@pytest.mark.parametrize("host", ["https://far.test", "far.test:443", "*.test", "", 443])
def test_an_allowed_host_that_could_never_match_is_refused(tmp_path, host):
    with pytest.raises(ValueError, match="allow_hosts takes names and addresses"):
        Cassette(tmp_path / "c", allow_hosts=[host])
