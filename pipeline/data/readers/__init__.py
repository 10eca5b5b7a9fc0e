"""Readers of the user's files and data frames."""
