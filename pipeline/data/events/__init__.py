"""Histories that rows share: each event is stored once, and a row points at a range of them."""
