"""Where rings and journals meet: saving a ring, and reading from both as one."""
