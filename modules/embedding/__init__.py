"""The embedding tables, and the way from their rows to one embedding for each field."""
