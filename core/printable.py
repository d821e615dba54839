"""Spelling out the characters that a terminal would obey, or that a reader would not see."""

import json
from collections.abc import Callable


def printable(text: str, keep: str = "") -> str:
    return _escaped(text, ascii, keep)


def printable_json(text: str) -> str:
    """The same JSON value. An encoder escapes only the first 32 control characters."""
    return _escaped(text, json.dumps, keep="\n")


def _escaped(text: str, quote: Callable[[str], str], keep: str) -> str:
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() or c in keep else quote(c)[1:-1] for c in text)
