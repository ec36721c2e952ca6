"""Writes rows to a ledger's files."""
