"""Watching the HTTP requests of a user's send function, so that we need not take its word."""
