"""Released programs import these two classes from here, and their pickles name this module."""

from pyobserver.host.cancellation import CancellationToken, ToolCancelled

__all__ = ["CancellationToken", "ToolCancelled"]
