"""Blocks that two or more interactions use."""
