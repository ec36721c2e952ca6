"""The host, its observers, and the handles through which a loop reports to it."""
