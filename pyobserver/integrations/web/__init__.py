"""Events over HTTP, on Starlette: server-sent events, Prometheus metrics and a live page."""

try:
    from pyobserver.integrations.web.app import create_app
    from pyobserver.integrations.web.stream import EventStream
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f"serving needs {error.name}: in pyobserver's clone, pip install '.[serve]'",
        name=error.name,
    ) from error

__all__ = ["EventStream", "create_app"]
