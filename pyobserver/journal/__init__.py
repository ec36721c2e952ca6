"""A journal on the disk: its settings, files, cursors and consumers. It knows no ring."""
