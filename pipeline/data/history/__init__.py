"""Adding each user's earlier rows to the rows of an event log, out of core."""
