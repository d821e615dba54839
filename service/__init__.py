"""Configuration, the HTTP API, the console and the embedded Temporal server."""
