"""These modules map tensors to tensors, and know nothing of files or the command line.

Shapes: B rows, F fields, D embedding width, Q width of an interaction's output,
m corrupted fields in a row, K noise samples, M features.
"""
