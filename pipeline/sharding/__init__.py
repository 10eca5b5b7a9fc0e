"""Where each embedding table lives, and how much memory that takes."""
