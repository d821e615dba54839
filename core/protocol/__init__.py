"""What may happen to an effect next. Each step reads a transaction and emits events."""
