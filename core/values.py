"""JSON values with exact decimals: their limits, their text, and when two are the same."""

import hashlib
import hmac
import json
import unicodedata
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from itertools import islice
from typing import Any
from uuid import UUID

import msgspec

from onceward.core.errors import InvalidEffect, TooLarge

MAX_FIELDS_BYTES = 256 * 1024
MAX_NESTING = 32
MAX_DIGITS = 100
MAX_NAME = 512
MAX_BATCH = 10_000
MAX_BATCH_BYTES = 16 * 1024 * 1024
# A full chunk of results must fit in one Temporal payload.
MAX_RESULT_BYTES = 4096
MAX_PAYLOAD_BYTES = 2 * 1024 * 1024
"""Temporal's limit."""

_PAST_THE_LIMIT = f"takes the fields past {MAX_FIELDS_BYTES // 1024} KiB"
_INTEGER_LIMIT = 10**MAX_DIGITS
_ENCODER = msgspec.json.Encoder(decimal_format="number", order="deterministic")
_DECODER = msgspec.json.Decoder(float_hook=Decimal)


def dumps(value: object) -> str:
    """JSON with sorted keys, in which a `Decimal` is a number with all its digits."""
    return _ENCODER.encode(value).decode()


def loads(text: str | bytes) -> Any:
    """Parse JSON, reading fractions as `Decimal`. Raises `ValueError` for anything malformed."""
    try:
        return _DECODER.decode(text)
    except RecursionError:
        raise ValueError("JSON is nested too deeply") from None
    except ArithmeticError:
        raise ValueError("a number is out of range") from None


def parse_input(name: str, text: str | bytes) -> Any:
    """Parse a caller's JSON. What can't be stored is let through, to be refused by its field."""
    with parsing(name):
        if isinstance(text, bytes):
            text = text.decode(json.detect_encoding(text), "surrogatepass")
        return INPUT_DECODER.decode(text)


@contextmanager
def parsing(name: str) -> Iterator[None]:
    """Around `INPUT_DECODER`, whose errors become refusals."""
    try:
        yield
    except RecursionError:
        raise TooLarge(name, f"is nested more than {MAX_NESTING} deep") from None
    except (json.JSONDecodeError, UnicodeError) as error:
        raise InvalidEffect(name, f"is not JSON: {error}") from None
    except (ValueError, ArithmeticError):
        raise InvalidEffect(name, f"holds a number of more than {MAX_DIGITS} digits") from None


def parse_object(name: str, text: str) -> dict[str, Any]:
    parsed = parse_input(name, text)
    if not isinstance(parsed, dict):
        raise InvalidEffect(name, 'must be a JSON object, such as {"order_id": "9410"}')
    return parsed


def _once(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise InvalidEffect(key, "is given twice")
        found[key] = value
    return found


INPUT_DECODER = json.JSONDecoder(
    parse_float=Decimal, parse_constant=Decimal, object_pairs_hook=_once
)


def encode_fields(fields: Mapping[str, Any]) -> str:
    try:
        payload = dumps(fields)
    except TypeError as error:
        raise InvalidEffect("fields", f"can't be stored as JSON: {error}") from None
    if len(payload.encode()) > MAX_FIELDS_BYTES:
        largest = max(fields, key=lambda field: len(dumps(fields[field])))
        raise TooLarge(largest, _PAST_THE_LIMIT)
    return payload


def dig(value: Any, path: str) -> Any:
    """The value at a dotted path, or None. The path "" or "." is the value itself."""
    for key in filter(None, path.split(".")):
        value = value.get(key) if isinstance(value, dict) else _at(value, key)
    return value


def dig_each(value: Any, path: str) -> list[Any]:
    """A `*` in the path stands for each item of a list or an object. What is missing is None."""
    found = [value]
    for key in filter(None, path.split(".")):
        if key == "*":
            found = [item for each in found for item in _items(each) or [None]]
        else:
            found = [it.get(key) if isinstance(it, dict) else _at(it, key) for it in found]
    return found


def _items(value: Any) -> Any:
    return value.values() if isinstance(value, dict) else isinstance(value, list) and value


def _at(value: Any, key: str) -> Any:
    listed = isinstance(value, list) and key.isdecimal() and int(key) < len(value)
    return value[int(key)] if listed else None


def dig_all(value: Any, path: str) -> list[Any]:
    return [found for found in dig_each(value, path) if found is not None]


def digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def salted(hashed: str, salt: str) -> str:
    """A digest or a fingerprint against which only those who have the salt can test a guess."""
    if not salt:
        return hashed
    return hmac.digest(salt.encode(), hashed.encode(), "sha256").hex()[: len(hashed)]


def check_text(field: str, text: str) -> str:
    """Refuse what neither UTF-8 nor PostgreSQL can hold."""
    if "\x00" in text:
        raise InvalidEffect(field, "contains a NUL character")
    try:
        text.encode()
    except UnicodeEncodeError:
        raise InvalidEffect(field, "contains a lone surrogate, which is not text") from None
    return text


def check_fields(fields: Mapping[str, object]) -> None:
    """Refuse what `check_value` would. It walks no more values than could fit."""
    room: float = MAX_FIELDS_BYTES
    if len(fields) > MAX_FIELDS_BYTES // len('"a":0,'):
        raise TooLarge("fields", f"are larger than {MAX_FIELDS_BYTES // 1024} KiB")
    for field, value in fields.items():
        if not (field.isascii() and field.isprintable()):
            check_text(field, field)
        if not (type(value) is str and value.isascii() and value.isprintable()):
            room = check_value(field, value, room)


def check_value(field: str, value: object, room: float = MAX_FIELDS_BYTES, depth: int = 1) -> float:
    """Refuse a value that could not be stored and sent exactly as given.

    A list or an object takes from `room` the fewest bytes that its JSON can have, before its items
    are looked at. What is left is returned.
    """
    match value:
        case str():
            if not (value.isascii() and value.isprintable()):
                check_text(field, value)
        case dict():  # The commonest, spared the slower tests below.
            return _check_items(field, (*value, *value.values()), room, depth)
        case int():
            if abs(value) >= _INTEGER_LIMIT:
                raise InvalidEffect(field, f"has more than {MAX_DIGITS} digits")
        case Decimal() | float():
            number = value if isinstance(value, Decimal) else Decimal(str(value))
            if not number.is_finite():
                raise InvalidEffect(field, "must be a finite number")
            if max(abs(number.adjusted()), len(number.as_tuple().digits) - 1) >= MAX_DIGITS:
                raise InvalidEffect(field, f"has more than {MAX_DIGITS} digits")
        case list() | tuple() | set() | frozenset():
            return _check_items(field, value, room, depth)
        case Mapping():
            return _check_items(field, (*value, *value.values()), room, depth)
        case datetime() if value.tzinfo and value.year in (1, 9999):
            try:
                value.astimezone(UTC)
            except OverflowError:
                raise InvalidEffect(field, "is out of the range of times") from None
        case None | date() | time() | timedelta() | UUID() | Enum():
            pass
        case _:
            raise InvalidEffect(field, f"a {type(value).__name__} can't be stored as JSON")
    return room


def _check_items(field: str, items: Collection[object], room: float, depth: int) -> float:
    if depth > MAX_NESTING:
        raise TooLarge(field, f"is nested more than {MAX_NESTING} deep")
    room -= 2 * len(items)
    for item in items:
        if type(item) is str:
            room -= len(item)
        if room < 0:
            raise TooLarge(field, _PAST_THE_LIMIT)
        if not (type(item) is str and item.isascii() and item.isprintable()):
            room = check_value(field, item, room, depth + 1)
    return room


def fingerprint(value: object) -> str:
    """A short hash on which equal values agree, however they were spelt."""
    return digest(dumps(_comparable(value)))[:16]


def _comparable(value: object) -> object:
    match value:
        case str():
            return unicodedata.normalize("NFC", value)
        case bool():
            return value
        case int() | Decimal() | float():
            # Decimal.normalize would round to the context's precision.
            plain = f"{Decimal(str(value)):f}"
            return Decimal(plain.rstrip("0").rstrip(".") if "." in plain else plain) or 0
        case datetime() if value.tzinfo:
            return value.astimezone(UTC)
        case Mapping():
            return {key: _comparable(item) for key, item in value.items()}
        case list() | tuple():
            return [_comparable(item) for item in value]
        case _:
            return value


def brief(text: str, limit: int = 500) -> str:
    """Somebody else's text, cut short and made storable."""
    return text[:limit].encode(errors="replace").decode().replace("\x00", "\ufffd")


def capped_result(value: object, limit: int = MAX_RESULT_BYTES) -> Any:
    """A destination's reply as plain JSON of bounded size. Never raises: the effect happened."""
    if isinstance(value, msgspec.Raw):  # A guarded activity's, which must come back whole.
        return value
    try:
        text = dumps(value)
        if len(text.encode()) > limit:
            text = dumps(_scalars_that_fit(value, limit - 32))
        result = plain(text)
        check_value("result", result)
    except (TypeError, ValueError, RecursionError, ArithmeticError, InvalidEffect):
        return {"truncated": True}
    return result


def plain(text: str) -> Any:
    """JSON without `Decimal`. A number that a float would round is given as text."""
    return _RESULT_DECODER.decode(text)


def _scalars_that_fit(value: object, room: int) -> dict[str, object]:
    kept: dict[str, object] = {"truncated": True}
    for key, item in islice(value.items(), room) if isinstance(value, Mapping) else ():
        size = len(dumps({key: item}).encode())
        if size <= min(room, 512):
            kept[key] = item
            room -= size
    return kept


def _float_or_text(literal: str) -> float | str:
    """Results cross the user's own converter, which may not know `Decimal`. None is rounded."""
    number = float(literal)
    return number if Decimal(repr(number)) == Decimal(literal) else literal


_RESULT_DECODER = msgspec.json.Decoder(float_hook=_float_or_text)


def printable(text: str, keep: str = "") -> str:
    return _escaped(text, ascii, keep)


def printable_json(text: str) -> str:
    """The same JSON value. An encoder escapes only the first 32 control characters."""
    return _escaped(text, json.dumps, keep="\n")


def _escaped(text: str, quote: Callable[[str], str], keep: str) -> str:
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() or c in keep else quote(c)[1:-1] for c in text)
