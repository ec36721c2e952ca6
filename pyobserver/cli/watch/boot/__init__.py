"""The folder that `watch` puts on PYTHONPATH. Anything here could hide a program's own module."""
