"""Reading a list to its end. A scan that can't be sure it got there fails."""

import asyncio
import re
from collections import Counter
from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

import httpx
from pydantic import AfterValidator, Field

from onceward.core.options import Mistake, check_fields
from onceward.core.values import dig
from onceward.destinations._http.conditions import Condition, Conditions, conditions
from onceward.destinations._http.replies import admits_failure
from onceward.destinations._http.templates import (
    Body,
    Encoder,
    HttpUrl,
    as_json,
    as_text,
    flattened,
    id_at,
    with_value_at,
)
from onceward.destinations._http.wire import Reply, ScanFailed, Wire

PAGING_FORMS = (
    '"none", "body:PATH", "header:NAME", "cursor:PATH:PARAMETER", "after:ITEM_PATH:PARAMETER" '
    'or "page:PARAMETER"'
)
_ARGUMENTS = {"none": 0, "body": 1, "header": 1, "cursor": 2, "after": 2, "page": 1}
# Sends share the event loop with a scan, and so does the timer that ends it.
_ITEMS_AT_ONCE = 500
_MORE = re.compile(r"(odata)?next(page)?(url|uri|link|cursor|token)?|has(more|next)(pages?)?")


def _method(given: str) -> str:
    if (method := given.strip().upper()) not in ("GET", "POST"):
        raise Mistake('must be "GET" or "POST"')
    return method


@dataclass(frozen=True)
class Listing:
    """Where a destination lists its objects, and how the list is paged."""

    url: Annotated[HttpUrl, Field(description="The address of the list's first page.")]
    # It is needed unless `one` is set: a wrong guess would read a match on page 2 as absent.
    next_page: Annotated[str, Field(description=f"How the list is paged: {PAGING_FORMS}.")] = ""
    items: Annotated[
        str, Field(description="The path of the list in the reply, unless that is the list.")
    ] = ""
    reference_field: Annotated[
        str | None, Field(description="The path of the reference in an item, if it differs.")
    ] = None
    id_field: Annotated[str | None, Field(description="The path of the id in an item.")] = None
    has_more: Annotated[
        str | None, Field(description="The path of a flag that is false on the last page.")
    ] = None
    max_pages: Annotated[int, Field(ge=1, description="A longer list proves no absence.")] = 100
    method: Annotated[str, AfterValidator(_method), Field(description="GET or POST.")] = "GET"
    body: Annotated[
        Body | None, Field(description="A template for a POST's body, which paging then changes.")
    ] = None
    one: Annotated[
        bool, Field(description="What stands at `items` is the object, and not a list.")
    ] = False
    absent: Annotated[Conditions, Field(description="Answers that prove absence.")] = ()
    contains: Annotated[
        bool, Field(description="The reference is a whole word of the text at `reference_field`.")
    ] = False
    match: Annotated[
        Body | None, Field(description="A template for some paths, to find an object by its facts.")
    ] = None
    ignore: Annotated[Conditions, Field(description="Items that are void, and so no match.")] = ()
    total: Annotated[
        str | None, Field(description='The path, or "header:NAME", of the count of all items.')
    ] = None

    def __post_init__(self) -> None:
        check_fields(self)
        self._check_paging()
        if self.body is not None and self.method != "POST":
            raise Mistake("body", 'needs method = "POST"')
        any_success = Condition.model_validate({"status": [200]})
        if any(it.covers(any_success) for it in conditions("absent", Condition, self.absent)):
            raise Mistake("absent", "would take every 200 for absence; add where, has or empty")
        if any(it.status or it.headers for it in conditions("ignore", Condition, self.ignore)):
            raise Mistake("ignore", "an item has no status or headers; use where, has or contains")

    def _check_paging(self) -> None:
        if self.one:
            if self.next_page not in ("", "none") or self.has_more:
                raise Mistake("one", "a single object has no pages; remove next_page and has_more")
            return
        if not self.next_page:
            raise Mistake("next_page", f"is missing; write {PAGING_FORMS}")
        kind, *arguments = self.next_page.split(":")
        if _ARGUMENTS.get(kind) != len(arguments) or not all(arguments):
            raise Mistake("next_page", f"write {PAGING_FORMS}")


class Page(NamedTuple):
    url: httpx.URL
    body: Any = None

    def parameter(self, name: str) -> Any:
        return self.url.params.get(name) if self.body is None else dig(self.body, name)

    def with_parameter(self, name: str, value: object) -> "Page":
        if self.body is None:
            return Page(self.url.copy_set_param(name, as_text(value)))
        return Page(self.url, with_value_at(self.body, name, value))


async def scan(
    wire: Wire,
    listing: Listing,
    url: str,
    body: Any = None,
    encode: Encoder = as_json,
    headers: Mapping[str, str] | None = None,
) -> AsyncIterator[dict[str, Any]]:
    """Every item on every page. Raises `ScanFailed` unless the scan is complete."""
    seen, count, total = Counter[str](), 0, 0
    async for reply, items in _pages(wire, listing, Page(httpx.URL(url), body), encode, headers):
        ids, texts = [id_at(item, listing.id_field or "id") for item in items], set()
        named = all(ids)
        for number, item in enumerate(items, 1):
            yield item
            if not named:
                texts.add(flattened(item))
            if number % _ITEMS_AT_ONCE == 0:
                await asyncio.sleep(0)
        # Two items with no id may be alike, so they show a repeat only on different pages.
        seen.update(filter(None, ids) if named else texts)
        count += len(items)
        if listing.total:
            if not (stated := str(dig(reply.at(listing.total), "0"))).isdecimal():
                raise ScanFailed(f"the reply has no number at {listing.total!r}")
            total = max(total, int(stated))  # It falls as items are deleted, and pages shift.
    if seen.total() > len(seen):
        raise ScanFailed("an item is listed twice, so the pages may have skipped another")
    if count < total:
        raise ScanFailed(f"the list has {total} items, and its pages gave {count}")


async def _pages(
    wire: Wire, listing: Listing, page: Page, encode: Encoder, headers: Mapping[str, str] | None
) -> AsyncIterator[tuple[Reply, list[dict[str, Any]]]]:
    visited = [page]
    for _ in range(listing.max_pages):
        typed, content = ({}, b"") if page.body is None else encode(page.body)
        reply = await wire.read(
            (listing.method, str(page.url), {**typed, **(headers or {})}, content)
        )
        # Later on, a 404 means that the list has gone from under the scan.
        if any(it.holds(reply, every=True) for it in listing.absent) and (
            reply.status < 300 or page is visited[0]
        ):
            return
        said, items = _items(wire, listing, reply)
        yield reply, items
        try:
            following = None if listing.one else _following(listing, page, reply, said, items)
        except (httpx.InvalidURL, ValueError):
            raise ScanFailed("the next page's address is malformed") from None
        if following is None:
            return
        if _origin(following.url) != _origin(visited[0].url) or following.url.userinfo:
            raise ScanFailed("the next page is on another origin, which gets no credentials")
        if following in visited:
            raise ScanFailed("the pages go round in a circle")
        visited.append(page := following)
    raise ScanFailed(f"the list is longer than {listing.max_pages} pages")


def _items(wire: Wire, listing: Listing, reply: Reply) -> tuple[Any, list[dict[str, Any]]]:
    if reply.status != httpx.codes.OK:
        raise ScanFailed(wire.reason(reply))
    items = dig(body := reply.json(), listing.items)
    # A single object may have a status of "failed", or an error, of its own.
    whole = listing.one and items is body and dig(body, listing.id_field or "id") is not None
    if admits_failure(body) and not whole:
        raise ScanFailed(f"the reply reports an error: {wire.reason(reply)}")
    if listing.one:
        stated_null = items is None and _has_key(body, listing.items)
        items = [] if stated_null else [items or None]
    if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
        wanted = "object" if listing.one else "list of objects"
        raise ScanFailed(f"the reply has no {wanted} at {listing.items or '.'!r}")
    return body, items


def _following(
    listing: Listing, page: Page, reply: Reply, body: Any, items: list[Any]
) -> Page | None:
    more = None
    if listing.has_more is not None:
        more = dig(body, listing.has_more)
        if not isinstance(more, bool):
            raise ScanFailed(f"the reply has no true or false at {listing.has_more!r}")
        if not more:
            return None
    following = _next_page(listing.next_page, page, reply, body, items)
    if more and following is None:
        raise ScanFailed("the reply says that there is more, but not where")
    if following is None and not _end_is_stated(listing.next_page, body):
        # Many APIs leave the link out on the last page, which is also how a typo looks.
        sign = sign_of_more(body) or (_linked(reply.headers.get("link", "")) and "Link")
        if sign:
            raise ScanFailed(f"{sign!r} in the reply points to more; check next_page")
    return following


def _has_key(body: Any, path: str) -> bool:
    parent, _, key = path.rpartition(".")
    return isinstance(holder := dig(body, parent), dict) and key in holder


def _end_is_stated(rule: str, body: Any) -> bool:
    """Whether the scan ended on an empty page, or on a key that is there and empty."""
    match rule.split(":"):
        case ["body" | "cursor", path, *_]:
            return _has_key(body, path)
    return rule.startswith(("after:", "page:"))


def sign_of_more(body: Any, depth: int = 3) -> str | None:
    """A key around the list that is set, and that by its name leads to another page."""
    if not (isinstance(body, dict) and depth):
        return None
    for key, value in body.items():
        # A link may be an object, such as {"href": null} on the last page.
        filled = any(value.values()) if isinstance(value, dict) else value
        if filled and _MORE.fullmatch(re.sub(r"[^a-z]", "", key.lower())):
            return str(key)
        if sign := sign_of_more(value, depth - 1):
            return sign
    return None


def _next_page(rule: str, page: Page, reply: Reply, body: Any, items: list[Any]) -> Page | None:
    match rule.split(":"):
        case ["body", path] if link := dig(body, path):
            if not isinstance(link, str):
                raise ScanFailed(f"{path!r} in the reply is not a URL")
            return Page(page.url.join(link), page.body)
        case ["header", name] if link := _linked(reply.headers.get(name.lower(), "").strip()):
            return Page(page.url.join(link), page.body)
        case ["cursor", path, parameter] if (cursor := dig(body, path)) not in (None, ""):
            if not isinstance(cursor, str | int):
                raise ScanFailed(f"{path!r} in the reply is not a cursor")
            return page.with_parameter(parameter, cursor)
        case ["after", path, parameter] if items:
            if (last := dig(items[-1], path)) is None:
                raise ScanFailed(f"the last item has no {path!r} to continue from")
            return page.with_parameter(parameter, last)
        case ["page", parameter] if items:
            number = page.parameter(parameter)
            return page.with_parameter(parameter, 2 if number is None else int(number) + 1)
    return None


def _linked(header: str) -> str | None:
    """The next URL from a header that holds either a bare URL or a list of links."""
    if not header.startswith("<"):
        return header
    for target, parameters in re.findall(r"<([^>]*)>([^<]*)", header):
        relation = re.search(r"""\brel\s*=\s*("[^"]*"|[^;,]*)""", parameters, re.IGNORECASE)
        if relation and "next" in relation[1].strip("\"'").lower().split():
            return str(target)
    return None


def _origin(url: httpx.URL) -> tuple[str, str, int | None]:
    return url.scheme, url.host, url.port
