"""Observe every supported SDK and framework in the process, with no change where they are used."""

from pyobserver.integrations.instrumenting.registry import Instrumentation, instrument

__all__ = ["Instrumentation", "instrument"]
