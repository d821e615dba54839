"""What a destination promises, and the tier that follows from it."""

import re
from dataclasses import dataclass
from datetime import timedelta
from enum import StrEnum
from typing import TypeAlias, TypedDict, Unpack, assert_never

from onceward.core.errors import ConfigError

Duration: TypeAlias = timedelta | float | str
"""A `timedelta`, a number of seconds, or text such as "500ms", "30s", "5m", "24h" or "7d"."""

_UNITS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}
_LONGEST = 3650 * 86400


def seconds(setting: str, duration: Duration) -> float:
    if isinstance(duration, timedelta):
        duration = duration.total_seconds()
    elif isinstance(duration, str):
        parts = re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*(ms|s|m|h|d)\s*", duration.lower())
        if not parts:
            raise ConfigError(f'{setting}: write {duration!r} as a duration like "30s" or "24h"')
        duration = float(parts[1]) * _UNITS[parts[2]]
    if not 0 < duration <= _LONGEST:
        raise ConfigError(f"{setting}: must be longer than zero and at most ten years")
    return float(duration)


def spell(duration: float) -> str:
    """A duration as a person would say it."""
    unit = next((unit for unit in "dhm" if duration >= 2 * _UNITS[unit]), "s")
    return f"{duration / _UNITS[unit]:.3g} {'min' if unit == 'm' else unit}"


class Tier(StrEnum):
    C1 = "C1"
    C2_BOUNDED = "C2 bounded"
    C2 = "C2"
    C3 = "C3"


class Terms(TypedDict, total=False):
    """The options that every destination takes."""

    send_timeout: Duration
    """How long a claim lasts, and so the longest that a send may take. 10 s by default."""
    key_window: Duration | None
    """How long the destination honours an idempotency key."""
    settle_within: Duration | None
    """Your statement that a request is visible this long after its deadline, or never."""
    max_resends: int
    """Sends that may follow a confirmed absence without asking a person. 1 by default."""
    watch_for: Duration
    """How long a resent or lost effect is watched for a late copy. 24 h by default."""
    probe_first: bool
    """Look once before an effect's first send, and adopt what is there."""
    probe_timeout: Duration
    """The longest that a whole scan may take, for each reference. 30 s by default."""
    concurrency: int
    """Sends in flight for each process, and so the most that one crash puts in doubt."""


@dataclass(frozen=True)
class Declaration:
    """`Terms`, checked, with every duration in seconds."""

    probes: bool
    send_timeout: float
    key_window: float | None
    settle_within: float | None
    max_resends: int
    watch_for: float
    probe_first: bool
    probe_timeout: float
    concurrency: int

    @property
    def tier(self) -> Tier:
        if self.key_window is not None:
            return Tier.C1
        if not self.probes:
            return Tier.C3
        return Tier.C2 if self.settle_within is None else Tier.C2_BOUNDED

    @property
    def probe_gap(self) -> float:
        return (self.settle_within or 0) / 4

    @property
    def promise(self) -> str:
        match self.tier:
            case Tier.C1:
                return (
                    f"Keys are honoured for {spell(self.key_window or 0)}, so a send in doubt is "
                    "replayed: exactly once if a replay is answered in that time, and at most "
                    "once unless a request arrives after it."
                )
            case Tier.C2_BOUNDED:
                return (
                    f"Exactly once if a request shows within {spell(self.settle_within or 0)} of "
                    "its deadline or never. If that fails, a duplicate that shows within "
                    f"{spell(self.watch_for)} is reported."
                )
            case Tier.C2:
                return (
                    "At most once. A send in doubt is probed until it appears, and a person "
                    "decides what stays absent."
                )
            case Tier.C3:
                return "At most once. A send in doubt is parked until a person decides."
            case _:
                assert_never(self.tier)


def declare(*, probes: bool, **terms: Unpack[Terms]) -> Declaration:
    if unknown := terms.keys() - Terms.__annotations__.keys():
        raise ConfigError(f"{min(unknown)}: unknown option; use {', '.join(Terms.__annotations__)}")
    window, bound = terms.get("key_window"), terms.get("settle_within")
    declared = Declaration(
        probes=probes,
        send_timeout=seconds("send_timeout", terms.get("send_timeout", 10)),
        key_window=None if window is None else seconds("key_window", window),
        settle_within=None if bound is None else seconds("settle_within", bound),
        max_resends=terms.get("max_resends", 1),
        watch_for=seconds("watch_for", terms.get("watch_for", "24h")),
        probe_first=terms.get("probe_first", False),
        probe_timeout=seconds("probe_timeout", terms.get("probe_timeout", 30)),
        concurrency=terms.get("concurrency", 32),
    )
    if not probes and (bound is not None or declared.probe_first):
        setting = "probe_first" if bound is None else "settle_within"
        raise ConfigError(f"{setting}: means nothing without a probe; add one or remove it")
    if declared.max_resends < 0:
        raise ConfigError("max_resends: must be 0 or more")
    if declared.concurrency < 1:
        raise ConfigError("concurrency: must be at least 1")
    return declared
