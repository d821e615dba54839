"""When two identities may be one thing, spelt in two ways.

The ledger stores `key_of` each effect, so a change to it needs a migration.
"""

import hashlib
import re
import unicodedata
from collections.abc import Collection, Iterable
from contextlib import suppress
from datetime import UTC, datetime
from difflib import SequenceMatcher
from functools import lru_cache

from msgspec import Struct

from onceward.core.model.identity import Subject

KEY = "alike "
# Letters and marks that are drawn as nothing. Controls and format characters go by their category.
_BLANK = re.compile(
    "[\u034f\u115f\u1160\u17b4\u17b5\u180b-\u180f\ufe00-\ufe0f\U000e0100-\U000e01ef]"
)
_UUID = re.compile(r"(?:urn:uuid:)?\{?([0-9a-f]{8}(?:-?[0-9a-f]{4}){3}-?[0-9a-f]{12})\}?")
_WHOLE = re.compile(r"(?<=\d)\.0+$")
_TIME = re.compile(r"\d{4}-?\d\d-?\d\d[t ]\d")


class Alias(Struct, frozen=True, array_like=True):
    """Another name under which the same effects have been sent."""

    effect_type: str
    scope: str | None
    """None if it varies with the request."""
    identity: tuple[str, ...]


@lru_cache(1024)
def folded(value: str) -> str:
    """The same text for all look-alikes."""
    if not (value.isascii() and value.isprintable()):
        value = _BLANK.sub("", unicodedata.normalize("NFKC", value))
        value = unicodedata.normalize("NFKC", "".join(map(_plain, value)).casefold())
    text = " ".join(value.lower().split())
    if uuid := _UUID.fullmatch(text):
        return uuid[1].replace("-", "")
    if _TIME.match(text):
        with suppress(ValueError, OverflowError):
            at = datetime.fromisoformat(text.upper())
            return (at.astimezone(UTC) if at.tzinfo else at).isoformat()
    return _WHOLE.sub("", text)


def _plain(character: str) -> str:
    category = unicodedata.category(character)
    if category == "Pd" or character == "\N{MINUS SIGN}":
        return "-"
    return "" if category in ("Cc", "Cf") and not character.isspace() else character


def spelling(values: Iterable[str]) -> str:
    """Without the fields' names, which a renamed type may have changed."""
    return KEY + " ".join(sorted(map(folded, values)))


def key(effect_type: str, scope: str, spelt: str) -> str:
    """It begins with the values, so that rising ids are written to the same pages."""
    whole = f"{effect_type}\n{folded(scope)}\n{spelt}".encode()
    return f"{spelt[:30]} {hashlib.blake2b(whole, digest_size=8).hexdigest()}"


def key_of(subject: Subject) -> str:
    return key(subject.effect_type, subject.scope, spelling(subject.identity.values()))


def agree(one: Subject, other: Subject, exact: Collection[str]) -> bool:
    """Whether they are alike in every identity field that both have."""
    return all(
        value == theirs if field in exact else folded(value) == folded(theirs)
        for field, value in one.identity.items()
        if (theirs := other.identity.get(field)) is not None
    )


def mistyped(typed: str, known: str) -> bool:
    """Of a scope: as `acme/prd` or `prod` is for `acme/prod`, and `shop-2` is not for `shop-1`."""
    typed, known = folded(typed), folded(known)
    numbered = re.findall(r"\d+", typed) != re.findall(r"\d+", known)
    close = not numbered and SequenceMatcher(None, typed, known).ratio() >= 0.75
    return close or typed in known.split("/")
