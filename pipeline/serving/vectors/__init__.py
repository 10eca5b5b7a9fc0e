"""The vectors of a field's values."""
