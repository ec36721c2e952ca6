"""An observer in a process of its own."""
