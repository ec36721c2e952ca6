"""What a secret is, and removing it."""
