"""Deterministic Temporal code. No SQL and no HTTP."""
