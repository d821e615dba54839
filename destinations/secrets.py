"""Keeping secrets out of what is stored or shown: providers quote them back in errors.

Everything is decided on a reply as it came. Only what is kept of it passes through here.
"""

import os
import re
from base64 import b64decode
from collections import deque
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from typing import Any, TypeVar
from urllib.parse import unquote

from msgspec.structs import replace

from onceward.core.model.answers import Match, Ok
from onceward.core.model.declaration import Progress, status_word
from onceward.core.model.states import Stage
from onceward.core.values import MAX_NESTING, MAX_RESULT_BYTES, capped_result, dig, dumps
from onceward.destinations import echoes

Made = TypeVar("Made", Ok, Match)

_SENSITIVE = re.compile(r"auth|token|secret|cookie|passw|sign|api[-_]?key|-key$", re.IGNORECASE)
# Hiding anything shorter would garble ordinary words, and protect nothing.
_SHORTEST = 4
_WORDS = re.compile(r"[A-Za-z._-]+|[0-9.]+")
_SETTING = re.compile(rf"(?!.{{8}})({_WORDS.pattern}|v\d+)?")
_URL = re.compile(r"[a-z][\w+.:-]*://(?:([^/?#]*)@)?[^/?#]*([^?#]*)(\S*)", re.IGNORECASE)
_MOST_RECENT = 256
# Stripe quotes a wrong key with only its middle masked, which no exact match would catch.
_QUOTED_KEY = re.compile(r"\b[sr]k_(?:test|live)_\w*\*[\w*]*")

_PLAIN_SEGMENT = re.compile(r"v\d{1,2}|[a-z]{0,16}([-_.][a-zA-Z]{1,14}){0,2}")
_BEFORE_A_SECRET = re.compile(r"hook|token|key|secret|passw|trigger", re.IGNORECASE)

# The environment belongs to the process, so what one table takes from it is hidden in all.
_variables: set[str] = set()


def note_variable(value: str) -> None:
    """The value of a `${NAME}`. A short word or number, a host and a file's path are settings."""
    parts = [value]
    if url := _URL.fullmatch(value):
        login, path, query = url.groups("")
        _variables.update(_long_enough([login, *map(unquote, login.split(":", 1)[-1:])]))
        segments = path.strip("/").split("/")
        parts = [*login.split(":", 1), *(it.split("=", 1)[-1] for it in re.split("[?#&]", query))]
        if not all(map(_SETTING.fullmatch, segments)):
            parts += ["/".join(segments), *set(segments) - set(_public(path).split("/"))]
        parts += [unquote(it) for it in parts]
    elif os.path.isabs(value) and os.path.exists(value):
        return
    _variables.update(_long_enough(it for it in parts if not _SETTING.fullmatch(it)))


def without_variables(text: str) -> str:
    return echoes.hide(text, _variables)


def public_path(path: str) -> str:
    """A URL's path with `*` for each segment that may be a credential, or may be anybody's id."""
    return _public(without_variables(path))


def _public(path: str) -> str:
    shown, guarded = [], False
    for segment in path.split("/")[:16]:
        sensitive = bool(_BEFORE_A_SECRET.search(segment))
        plain = _PLAIN_SEGMENT.fullmatch(segment) and not (sensitive and len(segment) > 8)
        shown.append(segment if not segment or (plain and not guarded) else "*")
        guarded |= sensitive
    return "/".join(shown)


class Secrets:
    """One destination's credentials. It hides the variables too."""

    def __init__(self, secrets: Iterable[str] = ()) -> None:
        self._lasting = _credentials_in(secrets, {})
        self._recent: deque[dict[str, bool]] = deque(maxlen=_MOST_RECENT)

    def keep(self, secrets: Iterable[str], headers: Mapping[str, str]) -> None:
        sensitive = {name: value for name, value in headers.items() if _SENSITIVE.search(name)}
        self._lasting |= _credentials_in(secrets, sensitive)

    def note(self, headers: Mapping[str, str]) -> None:
        """Credentials that will be replaced, so that only the latest need hiding."""
        if (tokens := _credentials_in((), headers)) not in self._recent:
            self._recent.append(tokens)

    def scrub(self, text: str, limit: int | None = None) -> str:
        """With `limit`, only that much of the text, and no part of a secret that it cuts."""
        return _scrub(text, self._credentials() | _variables, limit)

    def scrub_json(self, value: Any, spared: Collection[object] = ()) -> Any:
        secrets = self._credentials() | _variables
        return _scrub_json(value, secrets, spared) if secrets else value

    def scrub_object(self, made: Made, progress: Progress | None) -> Made:
        """Its id and its progress stay as they were, since later decisions rest on them."""
        if not (_variables or self._credentials()):
            return made
        id_ = echoes.hide(made.id, self._keys()) if isinstance(made.id, str) else made.id
        status, spared = made.status, [id_]
        if progress:
            path = (isinstance(made, Match) and progress.probe_field) or progress.field
            if (found := dig(made.result, path) if status is None else status) is not None:
                final = progress.stage(status_word(found)) is not Stage.PENDING
                status = status_word(found if final else self.scrub_json(_without_bulk(found)))
                spared.append(status)
        result = self.scrub_json(_without_bulk(made.result), spared)
        if result == made.result and made.status is None:
            status = None  # The engine reads it there.
        return replace(made, id=id_, result=result, status=status)

    def _keys(self) -> list[str]:
        """The credentials that can't be part of an honest id."""
        groups = (self._lasting, *self._recent)
        return [secret for group in groups for secret, is_key in group.items() if is_key]

    def _credentials(self) -> set[str]:
        return set(self._lasting).union(*self._recent)


def _without_bulk(result: Any) -> Any:
    """What the ledger keeps of a result that is too large or deep, and so is not worth scrubbing.

    Values are left out whole, so no secret is cut in two.
    """
    with suppress(TypeError, ValueError, RecursionError):  # It is not JSON.
        text = dumps(result)
        if len(text) <= MAX_RESULT_BYTES and text.count("{") + text.count("[") <= MAX_NESTING:
            return result
    return capped_result(result)


def _scrub(text: str, secrets: set[str], limit: int | None = None) -> str:
    return _QUOTED_KEY.sub(echoes.MARK, echoes.hide(text, secrets, limit))


def _scrub_json(value: Any, secrets: set[str], spared: Collection[object]) -> Any:
    match value:
        case str() if value not in spared:
            return hidden if (hidden := _scrub(value, secrets)) != value else value
        case int() if (digits := str(value)) in secrets and digits not in spared:
            return value if _SETTING.fullmatch(digits) else echoes.MARK
        case dict():  # A key that is plain words is the result's shape, not its content.
            return {
                key if _WORDS.fullmatch(str(key)) else _scrub_json(key, secrets, spared): (
                    _scrub_json(item, secrets, spared)
                )
                for key, item in value.items()
            }
        case list():
            return [_scrub_json(item, secrets, spared) for item in value]
        case _:
            return value


def _credentials_in(secrets: Iterable[str], headers: Mapping[str, str]) -> dict[str, bool]:
    """Each with whether it is surely a key. Any other may name an account, as many ids do."""
    found = {}
    for name, header in headers.items():
        found[token := header.strip().split(" ", 1)[-1]] = name.lower() == "authorization"
        if header.strip().lower().startswith("basic "):
            with suppress(ValueError):
                username, _, password = b64decode(token).decode().partition(":")
                found[password or username] = True
    found |= dict.fromkeys(secrets, True)
    return {it: found[it] and not _WORDS.fullmatch(it) for it in _long_enough(found)}


def _long_enough(secrets: Iterable[str]) -> set[str]:
    return {it for it in secrets if len(it) >= _SHORTEST}
