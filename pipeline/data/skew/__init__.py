"""Noticing rows that differ from those that a model was trained on."""
