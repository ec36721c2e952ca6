"""Writes one record for each run."""
