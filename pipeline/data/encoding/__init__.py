"""The way from a value to its id: each column's rules, and the vocabularies."""
