"""Python runs this as it starts under `pyobserver watch`. It waits for the import of an SDK.

It runs in every child, whose interpreter may lack pyobserver, and its time is added to each start.
So it imports only what Python has already loaded.
"""

from __future__ import annotations

import _thread
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_HERE = os.path.dirname(os.path.abspath(__file__))
_IMPORTS = os.path.join(_HERE, "..", "..", "..", "integrations", "instrumenting", "imports.py")


def _load_imports() -> Any:
    """Load imports.py by its path, since importing it would load the packages around it."""
    module = type(sys)("_pyobserver_imports")
    loader = type(globals()["__loader__"])(module.__name__, os.path.normpath(_IMPORTS))
    loader.exec_module(module)
    return module


def _say(message: str) -> None:
    try:  # noqa: SIM105
        os.write(2, os.fsencode(f"pyobserver: {message}\n"))
    except OSError:
        pass


def _missing_module(imports: Any) -> str | None:
    if (package := imports.find("pyobserver")) is None:
        return "pyobserver"
    folders = list(package.submodule_search_locations or ())
    inner = {"pyobserver._core": folders, "pyobserver.cli.watch": [f"{f}/cli" for f in folders]}
    needed = {**inner, "_cffi_backend": None, "orjson": None}
    return next((name for name, path in needed.items() if not imports.find(name, path)), None)


class _Waiting:
    def __init__(self, imports: Any, settings: str) -> None:
        self._settings: str | None = settings
        self._watcher = imports.ImportWatcher(imports.PACKAGES, before=self._start)
        self._renew_lock()
        os.register_at_fork(after_in_child=self._renew_lock)
        self._watcher.install()
        if any(name in sys.modules for name in imports.PACKAGES):
            self._start(None)

    def _renew_lock(self) -> None:
        self._lock = _thread.RLock()

    def _start(self, package: object) -> None:
        # A second thread that imports an SDK waits here, or its first calls would be missed.
        with self._lock:
            settings, self._settings = self._settings, None
            if settings is None:
                return
            try:
                from pyobserver.cli.watch.inside import start

                start(settings)
            except Exception as error:
                _say(f"process {os.getpid()} ({sys.executable}) runs unwatched: {error}")
            self._watcher.uninstall()


def _watch(settings: str) -> None:
    imports = _load_imports()
    # Only the main program is stopped if it cannot be watched. A child then runs unwatched.
    is_program = os.environ.pop("PYOBSERVER_WATCH_PID", None) == str(os.getpid())
    if is_program and (missing := _missing_module(imports)):
        cure = "install this version of pyobserver-hub for it"
        _say(f"cannot watch: {sys.executable} cannot import {missing}: {cure}")
        os._exit(1)
    _Waiting(imports, settings)


sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _HERE]
if "PYOBSERVER_WATCH" in os.environ:
    _watch(os.environ["PYOBSERVER_WATCH"])
if __name__ == "sitecustomize":
    # Import the program's own sitecustomize, which this one hides. If there is none, Python expects
    # the ImportError.
    del sys.modules[__name__]
    __import__(__name__)
