"""Who has asked to be told, and keeping the patches in place for as long as anyone has."""

from __future__ import annotations

import importlib
import os
import sys
import threading
from types import ModuleType

from pyobserver import ObserverHost
from pyobserver.integrations._common import checked_host
from pyobserver.integrations.instrumenting.imports import PACKAGES, ImportWatcher
from pyobserver.integrations.instrumenting.patches import Listener, Patches

_PACKAGE_OF = {module: package for package, (_, modules) in PACKAGES.items() for module in modules}


class Instrumentation:
    """What `instrument` returns."""

    def __init__(self, listener: Listener) -> None:
        self._listener = listener

    def remove(self) -> None:
        """Stop observing new calls. Those under way are reported to their end.

        The last handle to be removed takes the patches away. Removing twice is harmless.
        """
        _registry.remove(self)


def instrument(host: ObserverHost, *, requests: bool = False) -> Instrumentation:
    """Report every model call of a supported SDK or framework in this process to `host`.

    It holds for packages, clients and agents from before and after this call, in every thread, and
    imports no SDK itself. A call counts once, also where a framework makes it through a client or
    an adapter was added by hand. A version that cannot be patched is logged and left alone. With
    `requests`, what the model is asked is reported too.
    """
    handle = Instrumentation(Listener(checked_host(host), bool(requests)))
    _registry.add(handle)
    return handle


class _Registry:
    def __init__(self) -> None:
        self._handles: list[Instrumentation] = []
        self._listeners: tuple[Listener, ...] = ()
        self._patches: dict[str, Patches] = {}
        self._patched: dict[str, ModuleType] = {}
        self._watcher = ImportWatcher(_PACKAGE_OF, after=self._patch)
        self.renew_lock()

    def renew_lock(self) -> None:
        # Nothing is imported under it, since an importing thread may be waiting for it.
        self._lock = threading.RLock()

    def add(self, handle: Instrumentation) -> None:
        with self._lock:
            self._set_handles([*self._handles, handle])
            self._watcher.install()
        for name in _PACKAGE_OF:
            if sys.modules.get(name) is not None:
                # This only waits, in case another thread is still running the module's code.
                self._patch(importlib.import_module(name))

    def remove(self, handle: Instrumentation) -> None:
        with self._lock:
            self._set_handles([other for other in self._handles if other is not handle])
            if not self._handles:
                self._watcher.uninstall()
                self._patched.clear()
                while self._patches:
                    self._patches.popitem()[1].undo()

    def _set_handles(self, handles: list[Instrumentation]) -> None:
        self._handles = handles
        wanted: dict[ObserverHost, bool] = {}
        for host, requests in (handle._listener for handle in handles):
            wanted[host] = wanted.get(host, False) or requests
        self._listeners = tuple(Listener(*pair) for pair in wanted.items())

    def _patch(self, module: ModuleType) -> None:
        name = getattr(module, "__name__", "")
        if (package := _PACKAGE_OF.get(name)) is None:
            return  # a test has put a mock in its place
        file, functions = PACKAGES[package]
        patch = getattr(importlib.import_module(f"{__package__}.{file}"), functions[name])
        with self._lock:
            if not self._handles or self._patched.get(name) is module:
                return
            self._patched[name] = module
            patches = self._patches.setdefault(package, Patches(package, lambda: self._listeners))
            with patches.or_give_up():
                patch(module, patches)


_registry = _Registry()
os.register_at_fork(after_in_child=_registry.renew_lock)
