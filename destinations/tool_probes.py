"""What the result of a tool that only reads shows of one reference."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import model_validator

from onceward.core.model.answers import Absent, Indeterminate, Match, Present, ProbeResult
from onceward.core.model.identity import mentions
from onceward.core.options import Mistake, Table, Templated, optional, required
from onceward.core.values import brief, dig, dig_all
from onceward.destinations._http.conditions import Condition
from onceward.destinations._http.paging import sign_of_more
from onceward.destinations._http.replies import Reader
from onceward.destinations._http.templates import flattened, id_at, placeholders
from onceward.destinations.tool_results import Block, ToolResult


class ToolProbe(Table):
    tool: str = required("A tool that shows what the other has made.")
    arguments: Annotated[dict[str, Any], Templated] = optional("A template for its arguments.")
    items: str = optional('The path of a list in its result, or "." if that is the list.')
    next_page: Literal["none"] = optional("Says that the list is always whole.")
    has_more: str = optional("The path of a flag that is false when the list is whole.")
    total: str = optional("The path of the number of items that there are.")
    reference_field: str = optional("Where an item has the reference. By default, anywhere.")
    id_field: str = optional("The path of the id in an item.")
    ignore: list[Condition] = optional("Items that are void, and so no match.")

    @model_validator(mode="after")
    def _can_tell(self) -> Self:
        asks = "reference" in placeholders(self.arguments)
        if asks and self.items is not None and not self.reference_field:
            raise Mistake(
                "give reference_field, since an item could merely quote the {reference} "
                "that it was asked about"
            )
        if self.items is None and (self.ignore or self.total):
            raise Mistake("ignore and total are about a list; give items")
        if any(it.status or it.headers for it in self.ignore or ()):
            raise Mistake("ignore", "an item has no status or headers; use where, has or contains")
        return self

    @property
    def proves_absence(self) -> bool:
        return self.items is not None and bool(self.next_page or self.has_more)

    def probe_result(
        self, result: ToolResult, asked: Any, reference: str, reader: Reader
    ) -> ProbeResult:
        if result.is_error or any(it.admits_failure for it in result.blocks):
            return Indeterminate(brief(f"{self.tool} said: {result}"))
        # If it was asked about the reference, it may be saying "no results for" that.
        named = not _names(asked, reference) and any(
            _names(it.layers[0], reference) for it in result.blocks
        )
        if self.items is None:
            if named:
                return Present((Match(),), complete=False)
            return Indeterminate("its text does not show it, which proves nothing", answered=True)
        lists = [items for items in map(self._list_in, result.blocks) if items is not None]
        if not lists:
            return Indeterminate(f"the result has no list at {self.items!r}")
        naming = [it for items in lists for it in items if _names(it, reference)]
        ours = [self._match(it, reference, reader) for it in naming if self._is_ours(it, reference)]
        partial = next(filter(None, map(self._why_partial, result.blocks)), None)
        if ours:
            distinct = {it.id or flattened(it.result): it for it in ours}
            return Present((*distinct.values(),), complete=not partial)
        if naming or named:
            return Indeterminate("the result names the reference, but not where it was expected")
        return Indeterminate(partial, answered=True) if partial else Absent()

    def _list_in(self, block: Block) -> list[Any] | None:
        found = (dig(it, self.items) for it in block.layers)
        return next((it for it in found if isinstance(it, list)), None)

    def _is_ours(self, item: Any, reference: str) -> bool:
        stamp = dig_all(item, self.reference_field or "")
        return isinstance(item, dict) and _names(stamp, reference)

    def _match(self, item: Any, reference: str, reader: Reader) -> Match:
        flaw = reader.flaw_of(item, self.ignore or ())
        return Match(id_at(item, self.id_field or "id"), item, reference, flaw=flaw)

    def _why_partial(self, block: Block) -> str | None:
        """Why, by this block, the list may not be whole."""
        if not self.proves_absence:
            return "the list may not be whole"
        items = self._list_in(block)
        if items is not None and self.has_more:
            if block.at(self.has_more)[0] is not False:
                return f"the result has no false at {self.has_more!r}"
        elif sign := next(filter(None, map(sign_of_more, block.layers)), None):
            return f"{sign!r} in the result points to more"
        if items is None:
            return None
        ids = [made for it in items if (made := id_at(it, self.id_field or "id"))]
        if len(set(ids)) < len(ids):
            return "an item is listed twice, so another may have been skipped"
        if self.total:
            if not (total := str(block.at(self.total)[0])).isdecimal():
                return f"the result has no number at {self.total!r}"
            if len(items) < int(total):
                return f"the list has {total} items, and the result gave {len(items)}"
        return None


def _names(value: Any, reference: str) -> bool:
    # JSON writes a line break as two characters, and so do some servers' texts.
    return mentions(re.sub(r"\\+[nrt]", " ", flattened(value)), reference)
