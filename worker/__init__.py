"""What runs in a Temporal worker: the plugin, the supervisor and its jobs."""
