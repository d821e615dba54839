"""Where effects happen, and how to ask what happened there."""
