"""The names of `onceward.core.options` that the service's webhooks and passed tools use."""

from onceward.core.options import Expanded, Mistake, Table, optional, required, suggest

__all__ = ["Expanded", "Mistake", "Table", "optional", "required", "suggest"]
