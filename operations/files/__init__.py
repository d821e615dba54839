"""Files that people save. `reader` reads them all, and the rest say what their rows mean."""
