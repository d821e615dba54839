"""Running servers on this machine, for tests and for embedded use."""
