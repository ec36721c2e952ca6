"""The modules that we patch, and a way to hear of their import.

`pyobserver watch` loads this file by its path into every interpreter that starts. So it imports
nothing of ours, and nothing that takes time.
"""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Container, Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

    Listener = Callable[[ModuleType], object]

# For each package: our file that patches it, and its modules with the function there for each.
PACKAGES = {
    "openai": ("clients", {"openai._base_client": "patch"}),
    "anthropic": ("clients", {"anthropic._base_client": "patch"}),
    "google.genai": ("functions", {"google.genai.models": "patch_genai"}),
    "google.genai.interactions": (
        "functions",
        {"google.genai._gaos.google_genai": "patch_interactions"},
    ),
    "botocore": ("functions", {"botocore.client": "patch_botocore"}),
    "litellm": (
        "functions",
        {"litellm.main": "patch_completion", "litellm.responses.main": "patch_responses"},
    ),
    "langchain_core": (
        "langchain",
        {
            "langchain_core.callbacks.manager": "patch_callbacks",
            "langchain_core.language_models.chat_models": "patch_chat_models",
            "langchain_core.language_models.llms": "patch_llms",
        },
    ),
    "langgraph": ("langchain", {"langgraph.callbacks": "patch_graph_callbacks"}),
    "agents": ("openai_agents", {"agents.run": "patch"}),
    "pydantic_ai": ("pydantic_ai", {"pydantic_ai.agent": "patch"}),
}


def find(name: str, path: Sequence[str] | None = None, after: object = None) -> ModuleSpec | None:
    """Ask the finders of `sys.meta_path`: all of them, or those that come after one."""
    finders: list[Any] = list(sys.meta_path)
    for finder in finders[finders.index(after) + 1 if after in finders else 0 :]:
        spec: ModuleSpec | None = finder.find_spec(name, path) if _is_modern(finder) else None
        if spec is not None:
            return spec
    return None


def _is_modern(finder: object) -> bool:
    return hasattr(finder, "find_spec")


class ImportWatcher:
    """Calls `before` and `after` around the code of each module in `names`.

    They are not called while a module is looked for: Python then holds a lock that all imports
    need, and a program may look for a module that it never imports.
    """

    def __init__(
        self, names: Container[str], before: Listener | None = None, after: Listener | None = None
    ) -> None:
        self._names = names
        self.before = before
        self.after = after
        self._finding: set[str] = set()

    def install(self) -> None:
        if self not in sys.meta_path:
            sys.meta_path.insert(0, self)

    def uninstall(self) -> None:
        # A new list, since another thread's import may be half-way through the old one.
        sys.meta_path = [finder for finder in sys.meta_path if finder is not self]

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: object = None
    ) -> ModuleSpec | None:
        # Another tool's hook may start the search anew, and so come back here.
        if name not in self._names or name in self._finding:
            return None
        self._finding.add(name)
        try:
            spec = find(name, path, after=self)
        finally:
            self._finding.discard(name)
        if spec is not None and hasattr(spec.loader, "exec_module"):
            spec.loader = _Loader(spec.loader, self)  # type: ignore[assignment]
        return spec


class _Loader:
    def __init__(self, loader: Any, watcher: ImportWatcher) -> None:
        self._loader = loader
        self._watcher = watcher

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_loader"), name)

    def exec_module(self, module: ModuleType) -> None:
        # The module keeps its true loader, whose type tools such as pkg_resources look at.
        spec: Any = module.__spec__
        if spec is not None and spec.loader is self:
            spec.loader = module.__loader__ = self._loader
        if self._watcher.before:
            self._watcher.before(module)
        self._loader.exec_module(module)
        if self._watcher.after:
            self._watcher.after(module)
