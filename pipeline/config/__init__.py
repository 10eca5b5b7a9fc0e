"""The settings of a job: their schema, where they come from, and the one resolver."""
