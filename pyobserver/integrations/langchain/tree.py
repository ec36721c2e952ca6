"""LangChain's tree of open steps, and which of them are runs of ours."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any
from uuid import UUID

from langchain_core.runnables.config import var_child_runnable_config

from pyobserver import ObserverHost, current_run
from pyobserver.integrations._agent_run import AgentModelCall, AgentRun, OpenCall
from pyobserver.integrations._model_call import is_cancellation
from pyobserver.integrations._overheard import Body
from pyobserver.integrations.langchain.messages import Chunks
from pyobserver.streams import CancelGuard


@dataclass(eq=False)
class Node:
    """One of LangChain's own runs: a chain, a graph, a graph's node, a model call or a tool."""

    id: UUID
    parent: Node | None
    name: str
    session_id: str
    children: dict[UUID, Node] = field(default_factory=dict)
    # A tool or an inner graph becomes a child run once a model is called under it.
    may_be_agent: bool = False
    agent: AgentRun | None = None
    asked: AgentModelCall | None = None
    chunks: Chunks | None = None
    is_overheard: bool = False
    body: Body | None = None
    owes_stop_reason: bool = False
    guard: CancelGuard | None = None
    # The `id()` of the frame that makes its model call. All the prompts of a batch have the same.
    batch: int | None = None
    wants_structured_output: bool = False
    # A model may send its deltas in both forms. The first to come is the one that is used.
    has_tokens: bool = False
    has_events: bool = False
    call: OpenCall | None = None
    failed_calls: list[OpenCall] = field(default_factory=list)
    # An interrupt at it or below it is on its way up to the caller.
    is_pausing: bool = False

    def lineage(self) -> Iterator[Node]:
        node: Node | None = self
        while node is not None:
            yield node
            node = node.parent

    def pause(self) -> None:
        self.nearest_agent().is_interrupted = True
        for node in self.lineage():
            node.is_pausing = True

    def nearest_agent(self) -> AgentRun:
        node = self
        while node.agent is None and node.parent is not None:
            node = node.parent
        assert node.agent is not None
        return node.agent


# All the handlers of a host share its nodes, since a run can pass from one to another.
_open_nodes: weakref.WeakKeyDictionary[ObserverHost, tuple[dict[UUID, Node], threading.RLock]] = (
    weakref.WeakKeyDictionary()
)


def nodes_of(run_id: UUID) -> list[Node]:
    """One for each host that is watching that step."""
    return [node for nodes, _ in list(_open_nodes.values()) if (node := nodes.get(run_id))]


class Tree:
    def __init__(self, host: ObserverHost, session_id: str) -> None:
        self._host = host
        self._session_id = session_id
        self._nodes, self._lock = _open_nodes.setdefault(host, ({}, threading.RLock()))

    def get(self, run_id: UUID) -> Node | None:
        return self._nodes.get(run_id)

    def _parent_of(self, info: dict[str, Any]) -> Node | None:
        return self._nodes.get(info.get("parent_run_id") or _enclosing_run_id())

    def refuse_if_cancelled(self, info: dict[str, Any]) -> None:
        """Call it before `enter`: LangChain reports no end for a step whose start has raised."""
        parent = self._parent_of(info)
        if run := parent.nearest_agent().run if parent else current_run():
            run.cancel_token.raise_if_cancelled()

    def batch_of(self, node: Node) -> list[Node]:
        with self._lock:
            return [one for one in self._nodes.values() if node.batch and one.batch == node.batch]

    def enter(self, run_id: UUID, serialized: Any, info: dict[str, Any], *, joins: bool) -> Node:
        """With `joins`, a call outside any chain is part of the caller's run, if there is one."""
        metadata = info.get("metadata") or {}
        session = metadata.get("session_id") or metadata.get("thread_id") or self._session_id
        name = info.get("name") or (serialized or {}).get("name") or ""
        with self._lock:
            parent = self._parent_of(info)
            node = self._nodes[run_id] = Node(run_id, parent, name, str(session))
            if parent is not None:
                parent.children[run_id] = node
                return node
        outer = current_run()
        if joins and outer is not None and outer.host is self._host:
            node.agent = AgentRun(outer, is_borrowed=True)
        else:
            node.agent = self._start_run(node, outer)
        return node

    def _start_run(self, node: Node, parent: Any) -> AgentRun:
        return AgentRun(
            self._host.run(
                session_id=node.session_id or (parent.session_id if parent else ""),
                run_id=str(node.id),
                parent=parent,
                metadata={"agent": node.name},
            )
        )

    def leave(self, run_id: UUID, error: BaseException | None) -> None:
        """Forget a node and all under it, since an end can go missing when a run is cancelled."""
        with self._lock:
            if (node := self._nodes.pop(run_id, None)) is None:
                return
            if node.parent is not None:
                node.parent.children.pop(run_id, None)
        if node.guard is not None:
            node.guard.release()
        agent = node.nearest_agent()
        # A reader that leaves the stream at its `__interrupt__` has only taken the pause.
        if is_interrupt(error) or (node.is_pausing and is_cancellation(error)):
            node.pause()
            error = None
        elif is_control_flow(error):
            error = None
        elif node.is_pausing:
            for above in node.lineage():
                above.is_pausing = False
        for call in node.failed_calls:
            agent.end_tool(call, None, may_fail=error is not None)
        if node.agent is not None:
            self._leave_children(node, error)
            node.agent.end(error, only=node.asked)
        elif node.parent is not None:
            # A graph's node can return while a stream that it began is still being read, so its
            # children pass to its parent.
            with self._lock:
                for child in node.children.values():
                    child.parent = node.parent
                node.parent.children |= node.children

    def _leave_children(self, node: Node, error: BaseException | None) -> None:
        while node.children:
            child_id, child = node.children.popitem()
            self._leave_children(child, error)
            self.leave(child_id, error)

    def agent_for_model(self, node: Node) -> AgentRun:
        while node.agent is None and not node.may_be_agent and node.parent is not None:
            node = node.parent
        with self._lock:
            node.agent = node.agent or self._start_run(node, node.nearest_agent().run)
            return node.agent


def _enclosing_run_id() -> Any:
    """A step that is given callbacks anew, as by `with_fallbacks`, is not told of its parent."""
    config = var_child_runnable_config.get() or {}
    return getattr(config.get("callbacks"), "parent_run_id", None)


def is_control_flow(error: BaseException | None) -> bool:
    """LangGraph raises to pause a run, and to pass a `Command` to the graph above."""
    return any(kind.__name__ == "GraphBubbleUp" for kind in type(error).__mro__)


def is_interrupt(error: BaseException | None) -> bool:
    return is_control_flow(error) and type(error).__name__ != "ParentCommand"
