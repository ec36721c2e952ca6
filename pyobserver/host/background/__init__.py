"""Runs observers off the run's path, each behind a bounded queue."""
