"""Finding a known value in somebody else's text, however that has escaped or encoded it."""

import html
import json
import re
from base64 import b64encode
from bisect import bisect_right
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import TypeAlias
from urllib.parse import quote, unquote

MARK = "[secret]"
Span: TypeAlias = tuple[int, int]

# As in a URL, on a page, in a JSON string.
_LAYERS = 3
# How far past a cut the end of an echo is looked for.
_LONGEST_ECHO = 32 * 1024
# Less base64 than this turns up by chance.
_SHORTEST_BASE64 = 8
_URL_SAFE = str.maketrans("+/", "-_")


@dataclass(frozen=True)
class _Escape:
    """One way to escape a character."""

    pattern: re.Pattern[str]
    """All of it is one group."""
    read: Callable[[str], str]

    def undone(self, text: str) -> str:
        parts = self.pattern.split(text)
        escapes = parts[1::2]
        # A long text has millions of escapes, but few different ones.
        meanings = {escape: self.read(escape) for escape in set(escapes)}
        parts[1::2] = map(meanings.__getitem__, escapes)
        return "".join(parts)

    def traced(self, spans: list[Span], text: str) -> list[Span]:
        """Where spans of the text without its escapes stand in the text itself."""
        ends, shifts, read = [0], [0], cache(self.read)
        for escape in self.pattern.finditer(text):
            shifts.append(shifts[-1] + len(escape[0]) - len(read(escape[0])))
            ends.append(escape.end() - shifts[-1])

        def in_text(at: int) -> int:
            return at + shifts[bisect_right(ends, at) - 1]

        return [(in_text(start), in_text(end)) for start, end in spans]


def _unslashed(escape: str) -> str:
    if escape[1] == "x":
        return chr(int(escape[2:], 16))
    return "'" if escape[1] == "'" else str(json.loads(f'"{escape}"'))


_H = "[0-9a-fA-F]"
_BACKSLASH = rf"(\\(?:(?:u[dD][89abAB]{_H}{{2}}\\)?u{_H}{{4}}|x{_H}{{2}}|[\\/\"'bfnrt]))"
_PERCENT = rf"(%(?:[0-7]{_H}|[c-fC-F]{_H}(?:%[89abAB]{_H}){{1,3}}))"
_ESCAPES = (
    _Escape(re.compile(_BACKSLASH), _unslashed),
    _Escape(re.compile(_PERCENT), unquote),
    _Escape(re.compile(r"(&#?\w{1,32};)"), html.unescape),
)


def hide(text: str, secrets: Collection[str], limit: int | None = None) -> str:
    """The text, or its first `limit` characters, with a mark for each echo that begins there."""
    if not secrets:
        return text[:limit]
    searched = text if limit is None else text[: limit + _LONGEST_ECHO]
    forms = [form for it in secrets if len(it) <= len(text) for form in _forms(it)]
    kept, done = [], 0
    for start, end in sorted(_spans(searched, forms, _LAYERS, {})):
        if start >= done and (limit is None or start < limit):
            kept += [text[done:start], MARK]
        elif start >= done:
            break
        done = max(done, end)
    return "".join([*kept, text[done:limit]])


@lru_cache(maxsize=1024)
def _forms(secret: str) -> frozenset[str]:
    """What may stand in a text once its escapes are undone."""
    # A host's name comes back in lower case, a form has + for a space, and UTF-16 has NULs.
    forms = {secret, secret.lower(), secret.replace(" ", "+"), "\0".join(secret)}
    plain = secret.encode(errors="replace")
    for sent in (plain, quote(plain, safe="").encode()):
        # What stands before it, such as a login's name, shifts it by up to two bytes. The
        # characters that it shares with its neighbours can't be known.
        inner = [
            b64encode(bytes(shift) + sent)[(shift * 4 + 2) // 3 : (shift + len(sent)) * 4 // 3]
            for shift in range(3)
        ]
        for encoded in map(bytes.decode, [b64encode(sent), *inner]):
            if len(encoded) >= _SHORTEST_BASE64:
                forms |= {encoded, encoded.translate(_URL_SAFE)}
    return frozenset(forms)


def _spans(text: str, forms: list[str], layers: int, seen: dict[str, int]) -> Iterator[Span]:
    for form in forms:
        at = text.find(form)
        while at >= 0:
            yield at, at + len(form)
            at = text.find(form, at + 1)
    if not (layers and forms):
        return
    # One kind at a time, since a secret may itself look like an escape of another kind.
    for escape in _ESCAPES:
        plain = escape.undone(text)
        if plain != text and seen.get(plain, 0) < layers:
            seen[plain] = layers
            if found := [*_spans(plain, forms, layers - 1, seen)]:
                yield from escape.traced(found, text)
