"""Runs tools behind a gate that reports every step, and gives each call its context."""

from pyobserver.control.remote_confirm import RemoteConfirm
from pyobserver.events.kinds import Verdict
from pyobserver.events.values import (
    PartialResult,
    Progress,
    Structured,
    SubAgent,
    ToolCall,
    UserEvent,
)
from pyobserver.host.cancellation import CancellationToken, Cancelled, ToolCancelled
from pyobserver.host.questions import Answer, Question
from pyobserver.tools.action_ledger import ActionLedger
from pyobserver.tools.actions import ActionHandle, ActionObserver, add_action_observer
from pyobserver.tools.context import LLMClient, SessionStore, ToolContext, is_self_echo
from pyobserver.tools.gate import ToolGate
from pyobserver.tools.policy import Allow, Ask, Deny, PatternPolicy, Ruling
from pyobserver.tools.texts import Language

__all__ = [
    "ActionHandle",
    "ActionLedger",
    "ActionObserver",
    "Allow",
    "Answer",
    "Ask",
    "CancellationToken",
    "Cancelled",
    "Deny",
    "LLMClient",
    "Language",
    "PartialResult",
    "PatternPolicy",
    "Progress",
    "Question",
    "RemoteConfirm",
    "Ruling",
    "SessionStore",
    "Structured",
    "SubAgent",
    "ToolCall",
    "ToolCancelled",
    "ToolContext",
    "ToolGate",
    "UserEvent",
    "Verdict",
    "add_action_observer",
    "is_self_echo",
]
