"""Which activities may already have run twice, from Temporal's histories alone."""
