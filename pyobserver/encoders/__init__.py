"""One run as the server-sent events that an existing client reads."""

__all__: list[str] = []
