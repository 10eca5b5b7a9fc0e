"""Fitting a linear probe to frozen sources, and blending it with a task's own model."""
