"""Splitting a log so that its held-out rows tell how a model will do on tomorrow's.

`rows` leads. Each row gets a *moment*: its event time, its place in a file whose order shows
time, or a random number. Rows that share an outcome, which `copies` and `groups` find, share one
moment. `splitter` cuts the splits by the moments, and training cuts the statistics' folds by them.
A log with none of this is shuffled by `layout` alone.
"""
