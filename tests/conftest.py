import ctypes
import os
import signal
import subprocess
import sysconfig
import tempfile
import threading
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings
from hypothesis.internal.conjecture import providers

from pyobserver import ObserverHost
from pyobserver.testing import EventLog
from tests.support import python_command

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")
# Hypothesis also draws the constants of whatever modules are loaded. Those depend on the tests that
# ran before, so a seeded test would try other inputs in each order.
providers._get_local_constants = lambda: providers._local_constants
# A shell's background job ignores SIGINT, and so would each process that a test interrupts.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def hub_folder(monkeypatch):
    """Give each test, and the processes that it starts, a folder of hubs of its own."""
    tmpfs = "/dev/shm" if os.path.isdir("/dev/shm") else None
    with tempfile.TemporaryDirectory(prefix="pyobserver-test-", dir=tmpfs) as folder:
        monkeypatch.setenv("PYOBSERVER_DIR", folder)
        yield Path(folder)


@pytest.fixture(autouse=True)
def no_exception_is_left_as_being_handled(request):
    """An interruption inside an `except` can leave one, and later errors would chain to it."""
    # Not by `yield`, since a generator has a state of its own.
    request.addfinalizer(lambda: ctypes.pythonapi.PyErr_SetExcInfo(None, None, None))  # noqa: PT021


@pytest.fixture
def start_process():
    """Start a command, or a string of Python, with text pipes. It is killed after the test."""
    started = []

    def start(command, *args, **options):
        if isinstance(command, str):
            command = python_command(command, *args)
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        started.append(subprocess.Popen(command, **(pipes | options)))
        return started[-1]

    yield start
    for process in started:
        with process:
            process.kill()


@pytest.fixture
def terminal(tmp_path, monkeypatch):
    """Work in an empty folder, where `python` and `pyobserver` are those under test."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", sysconfig.get_path("scripts"), prepend=os.pathsep)
    # The plugins of the installed frameworks would add seconds to each start of pytest.
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.setenv("PYTEST_PLUGINS", "pyobserver._pytest_plugin")


@pytest.fixture
def log():
    return EventLog()


@pytest.fixture
def host(log):
    host = ObserverHost(raise_errors=True)
    host.register(log)
    return host


@pytest.fixture
def release():
    """What hung observers wait for. It is set after the test at the latest."""
    event = threading.Event()
    yield event
    event.set()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """Tests log lone surrogates on purpose, and xdist cannot send a report that holds one."""
    report = yield
    report.sections = [
        (title, text.encode(errors="backslashreplace").decode()) for title, text in report.sections
    ]
    return report
