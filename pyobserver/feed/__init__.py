"""RunFeed and its parts: they serve each run of one subscription to any number of listeners."""
