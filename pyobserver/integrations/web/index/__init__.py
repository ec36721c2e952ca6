"""The index behind the JSON API: every run and audited call of a source, in SQLite."""
