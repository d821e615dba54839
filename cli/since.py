"""The start of a period, as people type it: an age, a day or a time."""

import re
from datetime import UTC, datetime, timedelta

from onceward.core.errors import ConfigError

_EPOCH = datetime.fromtimestamp(0, UTC)
_DAY = 86400
_UNITS = {
    name: length
    for names, length in {
        "s sec second": 1,
        "m min minute": 60,
        "h hr hour": 3600,
        "d day": _DAY,
        "w wk week": 7 * _DAY,
        "mo month": 30 * _DAY,
        "y yr year": 365 * _DAY,
    }.items()
    for name in names.split()
}
# "mins" is a plural, and "ms" is not.
_AMOUNT = rf"(\d+(?:\.\d+)?) *({'|'.join(_UNITS)})(?:(?<=[a-z][a-z])s)?(?![a-z]) *"


def start_of(typed: str, now: datetime) -> datetime:
    if re.search(r"\d *M\b", typed):
        raise ConfigError("--since: M could be months or minutes; write mo or min")
    text = typed.strip().lower().removesuffix("ago").strip().removeprefix("-")
    if text == "all":
        return _EPOCH
    if text in ("today", "yesterday"):
        midnight = now.replace(hour=0, minute=0, second=0, microsecond=0)
        return midnight - timedelta(days=text == "yesterday")
    if re.fullmatch(f"(?:{_AMOUNT})+", text):
        age = sum(float(number) * _UNITS[unit] for number, unit in re.findall(_AMOUNT, text))
        return now - timedelta(seconds=min(age, now.timestamp()))
    try:
        at = datetime.fromisoformat(text.upper().removesuffix(" UTC"))
    except ValueError:
        raise ConfigError(
            f"--since: write {typed!r} as an age with its unit, such as 30d or 12h, or as a time, "
            "such as 2026-03-01 or 2026-03-01T14:30"
        ) from None
    at = at.replace(tzinfo=at.tzinfo or UTC)
    if at > now:
        raise ConfigError(f"--since: {typed!r} is in the future. A time with no offset is UTC.")
    return max(at, _EPOCH).astimezone(UTC)
