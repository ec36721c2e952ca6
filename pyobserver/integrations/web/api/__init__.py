"""The routes under `api/`. docs/web-api.md is their contract."""
