"""The path under which released programs import these two, and their pickles name them."""

from pyobserver.host.cancellation import CancellationToken, ToolCancelled

__all__ = ["CancellationToken", "ToolCancelled"]
