"""Cancel a run, or answer its question, from any process of the same user."""

__all__: list[str] = []
