"""The durable record of every effect, on SQLite or PostgreSQL."""

from onceward.ledger.ledger import Ledger

__all__ = ["Ledger"]
