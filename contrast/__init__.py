"""Demonstrations and experiments, with the reference destination and the fault proxy."""
