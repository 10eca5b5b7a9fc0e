"""Throughput and quality, measured through the real trainer."""
