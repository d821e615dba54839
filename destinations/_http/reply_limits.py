"""How much JSON a reply may hold. It is measured as text, since parsing it is the cost to avoid."""

import json
import re
from itertools import accumulate

from onceward.destinations._http.transport import Stop

MAX_VALUES = 500_000
"""As many as ordinary JSON has in `MAX_REPLY_BYTES`. Each is walked on the event loop."""
MAX_DEPTH = 512
"""Well inside what Python's own parser and encoder can nest."""

_TOO_MANY = f"the reply holds more than {MAX_VALUES:,} values"
_OPENS = re.compile(r"\s*[\[{]")
_STEPS = {"[": 1, "{": 1, "]": -1, "}": -1}


def check(body: bytes) -> None:
    """Raises `Stop` for JSON past a limit, which like a reply of too many bytes proves nothing."""
    if body.count(b"[") + body.count(b"{") <= MAX_DEPTH and body.count(b",") < MAX_VALUES // 2:
        return
    text = body.decode(json.detect_encoding(body), "replace")
    if not _OPENS.match(text):
        return
    # A key and its value have four quotes at most.
    parts = text.replace("\\\\", "").replace('\\"', "").split('"', 4 * MAX_VALUES)
    bare = "".join(parts[::2])
    if len(parts) > 4 * MAX_VALUES or sum(map(bare.count, ",[{")) > MAX_VALUES:
        raise Stop(_TOO_MANY)
    steps = filter(None, map(_STEPS.get, bare))
    if max(accumulate(steps)) > MAX_DEPTH:
        raise Stop(f"the reply is nested more than {MAX_DEPTH} deep")
