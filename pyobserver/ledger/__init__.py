"""Events on disk: the two observers that write them, and the reader."""
