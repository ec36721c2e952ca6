"""One run as the server-sent events that an existing client reads."""

from pyobserver.encoders.encoder import Encoder
from pyobserver.encoders.iterating import aencode, encode

__all__ = ["Encoder", "aencode", "encode"]
