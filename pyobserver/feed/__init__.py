"""One run to one client, for any number of clients."""
