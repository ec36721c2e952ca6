"""Reads a ledger back, however its files were rotated or saved."""
