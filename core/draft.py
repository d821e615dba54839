"""One effect inside one ledger transaction."""

from typing import Any

from onceward.core import values
from onceward.core.controls import Standing, declared_restore
from onceward.core.events import Entry, Event
from onceward.core.fold import apply
from onceward.core.record import Record


class Draft:
    """A change reads the record and emits events. The ledger commits all of them or none."""

    def __init__(self, record: Record, now: float, standing: Standing) -> None:
        self.record = record
        self.now = now
        """The database's clock, read after the effect was locked."""
        self.standing = standing
        self.entries: list[Entry] = []
        self.payloads: dict[str, str] = {}

    @property
    def restored_at(self) -> float | None:
        """When a restore was declared that may have made the ledger forget part of this effect."""
        return declared_restore(self.standing, self.record.created_at or self.now)

    def emit(self, event: Event) -> None:
        record = self.record
        apply(record, event, self.now)
        self.entries.append(Entry(record.version, self.now, record.state, event))

    def keep(self, payload: str) -> str:
        """Store JSON apart from the events, where it can be erased, and return its digest."""
        digest = values.digest(payload)
        if not self.record.erased:
            self.payloads[digest] = payload
        return digest

    def keep_result(self, result: Any) -> str | None:
        return None if result is None else self.keep(values.dumps(result))

    def payload(self, digest: str) -> str | None:
        return self.payloads.get(digest) or self.standing.payload(self.record.effect_id, digest)
