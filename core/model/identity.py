"""How business facts become an effect id and a reference."""

import hashlib
import re
import unicodedata
from collections.abc import Mapping, Sequence
from datetime import UTC, date, datetime
from enum import Enum
from uuid import UUID

import rfc8785

from onceward.core import values
from onceward.core.errors import InvalidEffect, TooLarge
from onceward.core.model.stored import Frozen
from onceward.core.values import MAX_NAME, check_text, check_value

CASELESS = " (caseless)"
REFERENCE = re.compile(r"ow_([0-9a-f]{32})(?:_([1-9][0-9]{0,8}))?")


class Subject(Frozen, frozen=True):
    """What names an effect. It outlives the payload, so an erased effect is still recognised."""

    effect_id: str
    effect_type: str
    scope: str
    identity: dict[str, str]


def clean_name(field: str, value: object) -> str:
    """The one spelling of an identity value, a scope or any other name."""
    plain = value.strip() if type(value) is str and value.isascii() and value.isprintable() else ""
    if 0 < len(plain) <= MAX_NAME:  # Nearly every name, so it is spared the rest.
        return plain
    if isinstance(value, Enum):
        value = value.value
    if isinstance(value, bool) or not isinstance(value, str | int | UUID | date):
        found = "null" if value is None else type(value).__name__
        raise InvalidEffect(field, f"must be text or an integer, not {found}")
    check_value(field, value)
    if isinstance(value, datetime) and value.tzinfo:
        value = value.astimezone(UTC)  # One instant must not name an effect in each time zone.
    text = unicodedata.normalize("NFC", check_text(field, str(value))).strip()
    if not text:
        raise InvalidEffect(field, "must not be empty")
    if len(text) > MAX_NAME:
        raise TooLarge(field, f"is longer than {MAX_NAME} characters")
    return text


def subject_of(effect_type: str, scope: object, identity: Mapping[str, object]) -> Subject:
    scope = clean_name("scope", scope)
    stable_ids = {field: clean_name(field, value) for field, value in identity.items()}
    named = {"effect_type": effect_type, "scope": scope, "stable_ids": stable_ids}
    # For text, RFC 8785 differs from plain sorted JSON only in how it sorts keys beyond ASCII.
    plain = "".join(stable_ids).isascii()
    canonical = values.dumps(named).encode() if plain else rfc8785.dumps(named)  # type: ignore[arg-type]
    return Subject(hashlib.sha256(canonical).hexdigest(), effect_type, scope, stable_ids)


def subject_by(
    effect_type: str, scope: object, identified_by: Sequence[str], fields: Mapping[str, object]
) -> Subject:
    identity = {}
    for spelt in identified_by:
        value = fields.get(field := spelt.removesuffix(CASELESS))
        identity[field] = value if field == spelt else clean_name(field, value).casefold()
    return subject_of(effect_type, scope, identity)


def reference_of(effect_id: str, reopenings: int = 0) -> str:
    return f"ow_{effect_id[:32]}" + (f"_{reopenings}" if reopenings else "")


def stamp_of(reference: str, style: str | None) -> str:
    """The form in which a reference is sent. As a hash, reopenings differ throughout."""
    if style is None:
        return reference
    digits = hashlib.sha256(reference.encode()).hexdigest()
    return str(UUID(digits[:32], version=4)) if style == "uuid" else digits[: int(style[4:])]


def salted_id(object_id: str, salt: str) -> str:
    """What the ledger has in place of an id that a codec must cover."""
    return "salted:" + values.salted(values.digest(object_id), salt)[:32]


def mentions(text: str, stamp: str) -> bool:
    """Banks break a reference up, and glue words to it. `ow_ab` is not in `ow_ab_1`."""
    reopened = (parts := REFERENCE.fullmatch(stamp)) and parts[2]
    longer = r"\d" if reopened else r"\s*_\s*[1-9]"
    broken = r"[\W_]*".join(map(re.escape, stamp.replace("ow_", "ow").replace("-", "")))
    return bool(re.search(f"{broken}(?!{longer})", text, re.IGNORECASE))


def stamp_pattern(style: str | None) -> str:
    if style == "uuid":
        return r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}"
    return f"[0-9a-f]{{{style[4:]}}}" if style else REFERENCE.pattern
