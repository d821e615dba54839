"""What a destination promises, and the tier that follows from it."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from decimal import Decimal
from enum import Enum, StrEnum
from fnmatch import fnmatchcase
from typing import Annotated, Any, Literal, TypeAlias, TypedDict, Unpack, assert_never, cast

from pydantic import AfterValidator, BeforeValidator, Field, PlainValidator

from onceward.core.errors import ConfigError
from onceward.core.model.states import Stage
from onceward.core.options import (
    Mistake,
    Url,
    check_fields,
    checked,
    instance_or_table,
    list_of,
    option,
)
from onceward.core.values import brief

Duration: TypeAlias = timedelta | float | str
"""A `timedelta`, a number of seconds, or text such as "500ms", "30s", "5m", "24h" or "7d"."""

_UNITS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}
_LONGEST = 3650 * 86400


def to_seconds(duration: object) -> float:
    """Raises `ValueError` for anything but a `Duration` in range."""
    if isinstance(duration, timedelta):
        length = duration.total_seconds()
    elif isinstance(duration, str):
        parts = re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*(ms|s|m|h|d)\s*", duration.lower())
        if not parts:
            raise ValueError(f'write {duration!r} as a duration like "30s" or "24h"')
        length = float(parts[1]) * _UNITS[parts[2]]
    elif isinstance(duration, int | float | Decimal) and not isinstance(duration, bool):
        length = float(Decimal(duration))  # Unlike an int, a huge Decimal becomes infinity.
    else:
        raise ValueError('must be a duration such as "30s"')
    if not 0 < length <= _LONGEST:
        raise ValueError("must be longer than zero and at most ten years")
    return length


def seconds(setting: str, duration: Duration) -> float:
    try:
        return to_seconds(duration)
    except ValueError as error:
        raise ConfigError(f"{setting}: {error}") from None


def _key_lifetime(given: object) -> float:
    return math.inf if str(given).strip().lower() in ("forever", "inf") else to_seconds(given)


def _key_window(given: object) -> float | None:
    """TOML has no null, and says `false`."""
    return None if given is None or given is False else _key_lifetime(given)


IN_SECONDS = PlainValidator(to_seconds, json_schema_input_type=str | float)
Seconds = Annotated[Duration, IN_SECONDS]
KeyLifetime = Annotated[Duration, PlainValidator(_key_lifetime, json_schema_input_type=str | float)]
KeyWindow = Annotated[
    Duration | None,
    PlainValidator(_key_window, json_schema_input_type=str | float | Literal[False]),
]


def spell(duration: float) -> str:
    """A duration as a person would say it."""
    if duration == math.inf:
        return "ever"
    unit = next((unit for unit in "dhm" if duration >= 2 * _UNITS[unit]), "s")
    return f"{duration / _UNITS[unit]:.3g} {'min' if unit == 'm' else unit}"


class Tier(StrEnum):
    C1 = "C1"
    C2_BOUNDED = "C2 bounded"
    C2 = "C2"
    C3 = "C3"


def status_word(value: object) -> str:
    value = value.value if isinstance(value, Enum) else value
    return brief(str(value).lower() if isinstance(value, bool) else str(value), 100)


def _listed(given: object) -> list[object]:
    """One value stands for a list of one, and a member of an enum for its value."""
    values = given if isinstance(given, list | tuple | set | frozenset) else [given]
    return [each.value if isinstance(each, Enum) else each for each in values]


_Statuses = Annotated[
    Sequence[object],
    list_of(str | int | bool, 'a list of statuses, such as ["paid"]'),
    BeforeValidator(_listed),
    AfterValidator(lambda statuses: tuple(map(status_word, statuses))),
]


@dataclass(frozen=True)
class Progress:
    """Where a result says how far its object has got. Any status that is not listed is pending."""

    field: Annotated[str, Field(description="The path of the object's status in the reply.")]
    succeeded: Annotated[_Statuses, Field(description="The statuses of one that is complete.")]
    failed: Annotated[_Statuses, Field(description="Those of one that has failed for good.")] = ()
    follow_for: Annotated[Seconds, Field(description="How long a failure is probed for.")] = "30d"
    probe_field: Annotated[
        str | None, Field(description="The path of the status in a probe's item, if it differs.")
    ] = None
    url: Annotated[
        Url | None, Field(description="For HTTP: where one object is read, by {destination_id}.")
    ] = None

    def __post_init__(self) -> None:
        check_fields(self)
        if not (self.field and self.succeeded):
            raise Mistake("needs a field, and the statuses that mean succeeded")
        if both := {*self.succeeded} & {*self.failed}:
            raise Mistake(f"{both.pop()} can't mean both succeeded and failed")
        if self.url is not None and "{destination_id}" not in self.url:
            raise Mistake("url", "must hold {destination_id}, to name one object")

    @property
    def period(self) -> float:
        return to_seconds(self.follow_for)

    def stage(self, status: str | None) -> Stage:
        if status in self.failed:
            return Stage.FAILED
        return Stage.SUCCEEDED if status in self.succeeded else Stage.PENDING


def _reference_style(style: str | None) -> str | None:
    if style is not None and not re.fullmatch(r"uuid|hex:(1[6-9]|[2-5][0-9]|6[0-4])", style):
        raise ValueError('must be "uuid", or "hex:N" with N from 16 to 64')
    return style


def _url_patterns(given: object) -> tuple[object, ...]:
    patterns = tuple(_listed(given))
    for each in patterns:
        if not (isinstance(each, str) and each.startswith(("*", "http"))):
            raise ValueError(f'write {each!r} as a whole URL, or as in "*/search"')
    return patterns


Concurrency = Annotated[int, Field(ge=1)]
AnyProgress = Annotated[Progress | Mapping[str, Any] | None, instance_or_table(Progress)]


class DestinationOptions(TypedDict, total=False):
    """The options that every destination takes, and `once` too."""

    send_timeout: Annotated[Seconds, option("10s", "The longest that a send may take.")]
    key_window: Annotated[
        KeyWindow, option(None, 'How long an idempotency key is honoured, or "forever".')
    ]
    settle_within: Annotated[
        Seconds | None, option(None, "A request shows this long after its deadline, or never.")
    ]
    max_resends: Annotated[
        int, Field(ge=0), option(1, "Resends after a confirmed absence, before a person is asked.")
    ]
    watch_for: Annotated[
        Seconds, option("24h", "How long a resent or lost effect is watched for a late copy.")
    ]
    probe_first: Annotated[
        bool, option(False, "Look before the first send, and adopt what is there.")
    ]
    probe_timeout: Annotated[
        Seconds, option("30s", "The longest that a whole scan may take, for each reference.")
    ]
    concurrency: Annotated[Concurrency, option(32, "Sends in flight for each process.")]
    reference_style: Annotated[
        str | None,
        AfterValidator(_reference_style),
        option(None, 'A hash to send in place of the reference: "uuid" or "hex:N".'),
    ]
    sight_check: Annotated[
        bool, option(True, "False where objects soon vanish, so a probe can't be tried on one.")
    ]
    breaker: Annotated[bool, option(True, "False to go on sending however many sends fail.")]
    progress: Annotated[
        AnyProgress, option(None, "For objects that the provider finishes, or fails, later.")
    ]
    watch: Annotated[
        bool, option(True, "False to take a send function's word, and not watch its requests.")
    ]
    harmless: Annotated[
        Sequence[str],
        PlainValidator(_url_patterns),
        option((), 'Patterns of URLs, such as "*/search", to which a POST changes nothing.'),
    ]


def common_options(options: DestinationOptions) -> DestinationOptions:
    """Of one kind's options, those that every destination takes."""
    common = {key: it for key, it in options.items() if key in DestinationOptions.__annotations__}
    return cast(DestinationOptions, common)


@dataclass(frozen=True)
class Declaration:
    """What a destination promises: its options, checked, with every duration in seconds."""

    probes: bool
    send_timeout: float
    key_window: float | None
    settle_within: float | None
    max_resends: int
    watch_for: float
    probe_first: bool
    probe_timeout: float
    concurrency: int
    reference_style: str | None
    sight_check: bool
    breaker: bool
    progress: Progress | None
    watch: bool
    harmless: tuple[str, ...]
    accounts: tuple[str, ...] = ()
    """Patterns of scopes, each with credentials of its own."""
    one_scope: bool = False
    """Its probe goes by facts that would not tell two scopes in one account apart."""
    by_facts: bool = False
    """Its probe finds objects that need not carry the reference."""

    def account(self, scope: str) -> str | None:
        """The pattern with the most text that matches. Empty if there are none to match."""
        if not self.accounts:
            return ""
        matching = (each for each in self.accounts if fnmatchcase(scope, each))
        return max(matching, key=lambda each: len(each.replace("*", "")), default=None)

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


def declare(*, probes: bool, **options: Unpack[DestinationOptions]) -> Declaration:
    valid: dict[str, Any] = dict(checked(DestinationOptions, options))
    for key in ("settle_within", "probe_first"):
        if valid[key] and not probes:
            raise Mistake(key, "means nothing without a probe; add one or remove it")
    return Declaration(probes=probes, **valid)
