"""The event backbone for LLM agent loops."""

# Type checkers and editors read `__init__.pyi`, which has the same names as plain imports.
# A name is loaded when it is first used, so that importing the package costs next to nothing.
_NAMES_BY_MODULE = {
    "events.columns": ["Columns"],
    "events.contexts": [
        "AttemptResetContext",
        "BudgetWarnContext",
        "CompactedContext",
        "CompactionFailedContext",
        "ConvergenceDetectedContext",
        "CustomContext",
        "EffectContext",
        "FallbackContext",
        "GateDecisionContext",
        "LoopDetectedContext",
        "LoopEvent",
        "ModelSwitchedContext",
        "PreCompactionContext",
        "ProducerLostContext",
        "RequestContext",
        "ResponseContext",
        "RunEndContext",
        "RunStartContext",
        "StreamContext",
        "StreamFailureContext",
        "TextDeltaContext",
        "ThinkingDeltaContext",
        "ToolCallReceivedContext",
        "ToolPostContext",
        "ToolPreContext",
        "TransportFallbackContext",
        "TurnEndContext",
        "TurnStartContext",
        "Unknown",
        "UsageContext",
        "UserEventContext",
    ],
    "events.convert": ["to_json_value"],
    "events.errors": ["HubClosed", "HubError", "HubNotFound"],
    "events.kinds": ["EventKind", "Verdict"],
    "events.observed": ["ObservedEvent", "TrajectoryEvent"],
    "events.reader": ["EventReader"],
    "events.values": [
        "PartialResult",
        "Progress",
        "Structured",
        "SubAgent",
        "ToolCall",
        "UserEvent",
        "describe_error",
    ],
    "host.background.observer": ["BackgroundObserver"],
    "host.cancellation": ["CancellationToken", "Cancelled", "ToolCancelled"],
    "host.delivery": ["deliver"],
    "host.handles": ["Call", "Run", "Turn", "current_run"],
    "host.host": ["ObserverHost"],
    "host.observers": ["EventObserver", "LoopObserver"],
    "hub.c_sources": ["get_include"],
    "hub.discovery": ["HubInfo", "ProducerInfo", "aattach", "attach", "list_hubs"],
    "feed.run_feed": ["RunEvicted", "RunFeed", "RunNotFound"],
    "hub.hub": ["EventHub"],
    "hub.lag": [
        "ConsumerInfo",
        "JournalInfo",
        "ReaderInfo",
        "forget_consumer",
        "inspect_journal",
        "list_consumers",
    ],
    "journal.settings": ["Journal"],
    "sources": ["read_events"],
    "hub.subscriber.process": ["SubscriberProcess"],
    "hub.subscription": ["Subscription"],
    "ledger.reading.reader": ["LedgerError", "LedgerReader", "read_ledger"],
    "redaction.redactor": ["Redactor"],
    "redaction.secrets": ["redact_secrets"],
    "ledger.schema": ["row_schema"],
    "ledger.trajectories.observer": ["TrajectoryObserver"],
    "ledger.writing.writer": ["EventLedgerObserver"],
}
_MODULE_OF = {name: module for module, names in _NAMES_BY_MODULE.items() for name in names}
_SUBMODULES = (
    *("control", "effects", "encoders", "integrations", "runs", "sources", "streams", "testing"),
    "tools",
)

__all__ = sorted(_MODULE_OF)


def __getattr__(name: str) -> object:
    import importlib

    if name == "__version__":
        return importlib.import_module("importlib.metadata").version("pyobserver-hub")
    if name in _SUBMODULES:
        return importlib.import_module(f"{__name__}.{name}")
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = importlib.import_module(f"{__name__}.{_MODULE_OF[name]}")
    return globals().setdefault(name, getattr(module, name))


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
