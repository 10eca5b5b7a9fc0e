"""Tensors in, tensors out: no files and no command line.

Shapes: B rows, F fields, D embedding width, Q width of an interaction's output,
m corrupted fields in a row, K noise samples, M features.
"""
