"""Keeping credentials out of what is stored: providers quote them back in errors."""

import json
import re
from collections import deque
from collections.abc import Iterable, Mapping
from itertools import chain
from typing import Any
from urllib.parse import quote

_SENSITIVE = re.compile(r"auth|token|secret|cookie|passw|sign|api-?key|-key$", re.IGNORECASE)
# Hiding anything shorter would garble ordinary words, and protect nothing.
_SHORTEST = 4
_PASSING = 256
# Stripe quotes a wrong key with only its middle masked, which no exact match would catch.
_QUOTED_KEY = re.compile(r"\b[sr]k_(?:test|live)_\w*\*[\w*]*")

_PLAIN_SEGMENT = re.compile(r"v\d{1,2}|[a-z]{0,16}([-_.][a-zA-Z]{1,14}){0,2}")
_BEFORE_A_SECRET = re.compile(r"hook|token|key|secret|passw|trigger", re.IGNORECASE)


def public_path(path: str) -> str:
    """A URL's path with `*` for each segment that may be a credential, or may be anybody's id."""
    shown, guarded = [], False
    for segment in path.split("/")[:16]:
        sensitive = bool(_BEFORE_A_SECRET.search(segment))
        plain = _PLAIN_SEGMENT.fullmatch(segment) and not (sensitive and len(segment) > 8)
        shown.append(segment if not segment or (plain and not guarded) else "*")
        guarded |= sensitive
    return "/".join(shown)


class Secrets:
    def __init__(self, secrets: Iterable[str], headers: Mapping[str, str] = {}) -> None:
        self._lasting = self._forms = _forms(secrets, headers)
        self._passing: deque[list[str]] = deque(maxlen=_PASSING)

    def keep(self, secrets: Iterable[str], headers: Mapping[str, str]) -> None:
        self._lasting = self._forms = _longest_first([*self._lasting, *_forms(secrets, headers)])

    def note(self, headers: Mapping[str, str]) -> None:
        """Credentials that will be replaced, so that only the latest need hiding."""
        if (forms := _forms(map(_token, headers.values()), {})) not in self._passing:
            self._passing.append(forms)
            self._forms = _longest_first(chain(self._lasting, *self._passing))

    def scrub(self, text: str) -> str:
        for form in self._forms:
            text = text.replace(form, "[secret]")
        return _QUOTED_KEY.sub("[secret]", text)

    def scrub_json(self, value: Any) -> Any:
        if not self._forms:
            return value
        match value:
            case str():
                return self.scrub(value)
            case dict():
                return {self.scrub(key): self.scrub_json(item) for key, item in value.items()}
            case list():
                return [self.scrub_json(item) for item in value]
            case _:
                return value


def _forms(secrets: Iterable[str], headers: Mapping[str, str]) -> list[str]:
    sensitive = [_token(value) for name, value in headers.items() if _SENSITIVE.search(name)]
    return _longest_first(
        form
        for it in (*secrets, *sensitive)
        if len(it) >= _SHORTEST
        for form in (it, quote(it, safe=""), json.dumps(it)[1:-1], it.replace("/", "\\/"))
    )


def _token(header: str) -> str:
    return header.strip().split(" ", 1)[-1]


def _longest_first(forms: Iterable[str]) -> list[str]:
    return sorted(set(forms), key=lambda form: (-len(form), form))
