"""The steps that touch the ledger and the destinations, and their Temporal definitions."""
