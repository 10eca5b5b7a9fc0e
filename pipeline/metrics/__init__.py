"""Exact evaluation metrics, over any number of ranks."""
