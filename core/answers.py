"""What a destination can say to a send and to a probe."""

from typing import Any, TypeAlias

from msgspec import Struct


class Ok(Struct, frozen=True, tag="ok", omit_defaults=True):
    """The destination did it. `id` must be the one that a probe reports for the same object."""

    id: str | None = None
    result: Any = None


class Rejected(Struct, frozen=True, tag="rejected"):
    """Proved: this attempt did nothing, and another would do no better."""

    reason: str


class NotSent(Struct, frozen=True, tag="not_sent", omit_defaults=True):
    """Proved: this attempt did nothing. Try again, after `retry_after` seconds if given."""

    reason: str
    retry_after: float | None = None


class Ambiguous(Struct, frozen=True, tag="ambiguous"):
    """It may have happened."""

    reason: str


Answer: TypeAlias = Ok | Rejected | NotSent | Ambiguous


class Match(Struct, frozen=True, omit_defaults=True):
    """An object at the destination, and the reference stamped on it."""

    id: str | None = None
    result: Any = None
    reference: str | None = None


class Present(Struct, frozen=True, tag="PRESENT", omit_defaults=True):
    """Every object that carries the reference."""

    matches: tuple[Match, ...]
    complete: bool = True
    """False if part of the scan failed, so that there may be more."""


class Absent(Struct, frozen=True, tag="ABSENT"):
    """A complete, successful scan found nothing."""


class Indeterminate(Struct, frozen=True, tag="INDETERMINATE"):
    """The scan failed or was cut short, so it proves nothing."""

    reason: str


Sighting: TypeAlias = Present | Absent | Indeterminate
