"""Ways in and out of a host for other packages. Importing this imports none of them."""

__all__: list[str] = []
