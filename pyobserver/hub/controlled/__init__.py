"""The producer's side of control: its socket, and what a request on it does."""
