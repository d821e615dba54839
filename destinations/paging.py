"""Reading a list to its end. A scan that can't be sure it got there fails."""

import re
from collections.abc import AsyncIterator
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

import httpx

from onceward.core.errors import ConfigError
from onceward.destinations.templates import as_text, check_url, dig
from onceward.destinations.wire import Reply, ScanFailed, Wire


class Paging(StrEnum):
    NONE = "none"
    BODY = "body"
    HEADER = "header"
    CURSOR = "cursor"
    AFTER = "after"
    PAGE = "page"


PAGING_FORMS = (
    '"none", "body:PATH", "header:NAME", "cursor:PATH:PARAMETER", "after:ITEM_PATH:PARAMETER" '
    'or "page:PARAMETER"'
)
_ARGUMENTS = {"none": 0, "body": 1, "header": 1, "cursor": 2, "after": 2, "page": 1}
_MORE = re.compile(r"(odata)?next(page)?(url|uri|link|cursor|token)?|has(more|next)(pages?)?")


@dataclass(frozen=True)
class Listing:
    """Where a destination lists its objects, and how the list is paged."""

    url: str
    next_page: str
    """No default: a wrong guess would read a match on page 2 as absent."""
    items: str = ""
    """The dotted path of the list in the reply. Empty if the reply is the list."""
    reference_field: str | None = None
    """Where an item carries the reference, if not where the request did."""
    id_field: str | None = None
    has_more: str | None = None
    """The path of a flag that is false on the last page."""
    max_pages: int = 100

    def __post_init__(self) -> None:
        check_url("url", self.url)
        kind, *arguments = self.next_page.split(":")
        if _ARGUMENTS.get(kind) != len(arguments) or not all(arguments):
            raise ConfigError(f"next_page: write {PAGING_FORMS}")
        if self.max_pages < 1:
            raise ConfigError("max_pages: must be at least 1")


async def scan(wire: Wire, listing: Listing, url: str) -> AsyncIterator[dict[str, Any]]:
    """Every item on every page. Raises `ScanFailed` unless the scan is complete."""
    first = page = httpx.URL(url)
    visited = set()
    for _ in range(listing.max_pages):
        visited.add(page)
        reply = await wire.get(page)
        body = reply.json()
        if _admits_failure(body):
            raise ScanFailed(f"the reply reports an error: {wire.reason(reply)}")
        items = dig(body, listing.items)
        if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
            raise ScanFailed(f"the reply has no list of objects at {listing.items or '.'!r}")
        for item in items:
            yield item
        try:
            following = _following(listing, reply, body, items)
        except (httpx.InvalidURL, ValueError):
            raise ScanFailed("the next page's address is malformed") from None
        if following is None:
            return
        if _origin(following) != _origin(first) or following.userinfo:
            raise ScanFailed("the next page is on another origin, which gets no credentials")
        if following in visited:
            raise ScanFailed("the pages go round in a circle")
        page = following
    raise ScanFailed(f"the list is longer than {listing.max_pages} pages")


def _following(listing: Listing, reply: Reply, body: Any, items: list[Any]) -> httpx.URL | None:
    more = None
    if listing.has_more is not None:
        more = dig(body, listing.has_more)
        if not isinstance(more, bool):
            raise ScanFailed(f"the reply has no true or false at {listing.has_more!r}")
        if not more:
            return None
    following = _next_url(listing.next_page, reply, body, items)
    if more and following is None:
        raise ScanFailed("the reply says that there is more, but not where")
    if following is None and not _end_is_stated(listing.next_page, body):
        # Many APIs leave the link out on the last page, which is also how a typo looks.
        sign = _sign_of_more(body) or (_linked(reply.headers.get("link", "")) and "Link")
        if sign:
            raise ScanFailed(f"{sign!r} in the reply points to more; check next_page")
    return following


def _admits_failure(body: Any) -> bool:
    """Some APIs answer 200 with an error beside an empty or partial list."""
    return isinstance(body, dict) and (
        any(body.get(key) for key in ("error", "errors", "incomplete_results", "timed_out"))
        or any(body.get(key) is False for key in ("ok", "success"))
        or body.get("status") in ("error", "fail", "failed")
    )


def _end_is_stated(rule: str, body: Any) -> bool:
    """Whether the scan ended on an empty page, or on a key that is there and empty."""
    kind, *arguments = rule.split(":")
    if kind in (Paging.BODY, Paging.CURSOR):
        parent, _, key = arguments[0].rpartition(".")
        holder = dig(body, parent)
        return isinstance(holder, dict) and key in holder
    return kind in (Paging.AFTER, Paging.PAGE)


def _sign_of_more(body: Any, depth: int = 3) -> str | None:
    """A key around the list that is set, and that by its name leads to another page."""
    for key, value in body.items() if isinstance(body, dict) and depth else ():
        # A link may be an object, such as {"href": null} on the last page.
        filled = any(value.values()) if isinstance(value, dict) else value
        if filled and _MORE.fullmatch(re.sub(r"[^a-z]", "", key.lower())):
            return str(key)
        if sign := _sign_of_more(value, depth - 1):
            return sign
    return None


def _next_url(rule: str, reply: Reply, body: Any, items: list[Any]) -> httpx.URL | None:
    kind, *arguments = rule.split(":")
    url = reply.url
    match Paging(kind):
        case Paging.NONE:
            return None
        case Paging.BODY:
            link = dig(body, arguments[0])
            if link and not isinstance(link, str):
                raise ScanFailed(f"{arguments[0]!r} in the reply is not a URL")
            return url.join(link) if link else None
        case Paging.HEADER:
            link = _linked(reply.headers.get(arguments[0], "").strip())
            return url.join(link) if link else None
        case Paging.CURSOR:
            cursor = dig(body, arguments[0])
            if not isinstance(cursor, str | int | None):
                raise ScanFailed(f"{arguments[0]!r} in the reply is not a cursor")
            return (
                None if cursor in (None, "") else url.copy_set_param(arguments[1], as_text(cursor))
            )
        case Paging.AFTER:
            if not items:
                return None
            if (last := dig(items[-1], arguments[0])) is None:
                raise ScanFailed(f"the last item has no {arguments[0]!r} to continue from")
            return url.copy_set_param(arguments[1], as_text(last))
        case Paging.PAGE:
            number = int(url.params.get(arguments[0], "1"))
            return url.copy_set_param(arguments[0], number + 1) if items else None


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
