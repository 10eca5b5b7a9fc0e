"""Inferring each column's role, and fitting its rules on a sample."""
