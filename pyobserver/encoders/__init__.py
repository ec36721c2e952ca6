"""One run as the server-sent events that an existing client reads."""

from pyobserver.encoders.encoder import SSE_HEADERS, Encoder
from pyobserver.encoders.iterating import aencode, encode

__all__ = ["SSE_HEADERS", "Encoder", "aencode", "encode"]
