"""Telling which items of a list are one effect's."""

import re
from collections.abc import Iterator, Mapping
from decimal import Decimal, InvalidOperation
from typing import Any

from onceward.core.model.identity import mentions, stamp_pattern
from onceward.core.values import dig, dig_all
from onceward.destinations._http import templates
from onceward.destinations._http.paging import Listing
from onceward.destinations._http.templates import as_text


class Lookup:
    """`path` is where an item carries the reference. One that is fetched by it need not."""

    def __init__(
        self, listing: Listing, path: str | None, style: str | None, addressed: bool
    ) -> None:
        self._addressed = addressed
        self.listing, self.path = listing, None if listing.match else path
        self.facts = dict(templates.leaves(listing.match or {}))
        # Some servers give a UUID back in capitals.
        self._any_stamp = re.compile(rf"(?<!\w)(?:{stamp_pattern(style)})(?!\w)", re.I | re.A)

    def __str__(self) -> str:
        inside = self.listing.items + ("" if self.listing.one else ".*")
        paths = self.facts or [self.path or ""]
        return ", ".join(f"{inside}.{path}".strip(".") or "the reply" for path in paths)

    def is_ours(self, item: Any, known: Mapping[str, Any]) -> bool:
        if self.facts:
            return all(
                any(
                    _same(found, templates.fill_body(wanted, known))
                    for found in dig_all(item, path)
                    for wanted in (allowed if isinstance(allowed, list) else [allowed])
                )
                for path, allowed in self.facts.items()
            )
        texts, reference = self._texts(item), known["reference"]
        if self._addressed and not texts:
            return dig(item, self.listing.id_field or "id") is not None
        if self.listing.contains:
            return any(mentions(text, reference) for text in texts)
        return any("".join(text.split()).lower() == reference for text in texts)

    def is_misread(self, item: Any, reference: str) -> bool:
        """Whether an item that is not ours may be, so that the declaration looks amiss."""
        # Another effect's text may quote ours, so an item with a stamp of its own needs it whole.
        stamped = any(map(self._any_stamp.fullmatch, self._texts(item)))
        return not self.facts and any(
            text == reference if stamped else mentions(text, reference) for text in _strings(item)
        )

    def stamp_on(self, item: Any) -> str | None:
        """The reference that an item carries, or else whatever text stands in its place."""
        texts = self._texts(item)
        for text in texts:
            stamp = self._any_stamp.search(text)
            if stamp and (self.listing.contains or stamp[0] in texts):
                return stamp[0]
        return texts[0] if texts else None

    def _texts(self, item: Any) -> list[str]:
        found = dig_all(item, self.path) if self.path else []
        listed = (each for it in found for each in (it if isinstance(it, list) else [it]))
        return [text for text in listed if isinstance(text, str)]


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, dict | list):
        for part in [*value, *value.values()] if isinstance(value, dict) else value:
            yield from _strings(part)
    elif isinstance(value, str):
        yield value


def _same(found: object, wanted: object) -> bool:
    """An id may come back as a number, and an amount with other zeros."""
    if isinstance(wanted, Decimal):
        try:
            return Decimal(as_text(found)) == wanted
        except InvalidOperation:
            return False
    return as_text(found) == as_text(wanted)
