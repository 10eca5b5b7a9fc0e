"""Code that maps tensors to tensors, and knows nothing of files or the command line.

Start with `pretraining/`, which holds the papers' methods. Each is an `Objective` on a `Backbone`,
which joins the tables of `embedding/` to one of the `interactions/`.

Shapes: B rows, F fields, D embedding width, Q width of an interaction's output,
m corrupted fields in a row, K noise samples, M features.
"""
