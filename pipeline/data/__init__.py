"""From raw files to batches of ids. Only `stream` imports torch."""
