"""Other people's words in events, which no codec covers. They are kept as payloads, and cited."""

import re
from collections.abc import Callable

from onceward.core import values

KEY_LENGTH = 12
_CITED = re.compile(rf"\[encoded ([0-9a-f]{{{KEY_LENGTH}}})\]")


def citation(key: str) -> str:
    return f"[encoded {key}]"


def expanded(text: str, stored: Callable[[str], str | None]) -> str:
    """With the words in place of each citation, unless they are erased."""
    return _CITED.sub(lambda it: values.loads(stored(it[1]) or values.dumps(it[0])), text)


def expanded_json(text: str, stored: Callable[[str], str | None]) -> str:
    return _CITED.sub(lambda it: (stored(it[1]) or f'"{it[0]}"')[1:-1], text)
