"""What is kept for ever of a pruned effect, besides its names. A stored format: only add."""

from msgspec import Struct

from onceward.core.model.callers import Undoing


class Made(Struct, frozen=True, array_like=True, omit_defaults=True, forbid_unknown_fields=True):
    """One reference, and the objects that were made under it."""

    ids: tuple[str, ...]
    reopening: int = 0
    stamp: str | None = None
    unnamed: int = 0
    undone: int = 0
    failed: tuple[str | None, ...] = ()


class Tombstone(
    Struct, frozen=True, array_like=True, omit_defaults=True, forbid_unknown_fields=True
):
    identity: dict[str, str]
    material: dict[str, str] | None
    version: int
    made: tuple[Made, ...] = ()
    end: tuple[str, str] | None = None
    """How it ended, if it does not stand, and why."""
    reopenings: int = 0
    standing: tuple[int, str | None] | None = None
    """The reopening and the id of the object that stands, unless that is the first."""
    unverified: bool = False
    reverses: Undoing | None = None
    undone: dict[str, tuple[str, str | None]] = {}
    """The reference and id of each object that another effect has reversed."""
    withdrawn: tuple[str, ...] = ()
    workflow: str | None = None
    """Only of an effect that does not stand."""
    denied: tuple[str, ...] = ()
    """Request ids. These and the withdrawn ones may not send after a reopening either."""
