"""Reading values: how cells, numbers, times and categories are spelt."""
