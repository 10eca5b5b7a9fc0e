"""Progress and metrics, for people and for programs."""
