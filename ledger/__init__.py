"""The durable record of every effect, on SQLite or PostgreSQL. All SQL is in here."""

from sqlalchemy import Connection

from onceward.ledger.ledger import Ledger
from onceward.ledger.shared import ReadSet

__all__ = ["Connection", "Ledger", "ReadSet"]
