"""Issues and comments on GitHub and Gitea, found again by a stamp on the body's first line."""

import asyncio
import re
import time
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from typing import Any, ClassVar, Unpack

import httpx

from onceward.core import values
from onceward.core.answers import (
    Ambiguous,
    Answer,
    Indeterminate,
    Match,
    NotSent,
    Ok,
    Rejected,
    Sighting,
)
from onceward.core.declaration import Terms
from onceward.core.effects import Effect, type_of
from onceward.core.errors import ConfigError
from onceward.destinations import templates
from onceward.destinations.base import Destination, Outbound, sighting_of
from onceward.destinations.paging import Listing, scan
from onceward.destinations.wire import LONGEST_RETRY_AFTER, Reply, ScanFailed, Wire

GITHUB_URL = "https://api.github.com"
_OPENING = "<!-- onceward:"
_REPOSITORY = re.compile(r"(?!\.+/)[\w.-]+/(?!\.+$)[\w.-]+", re.ASCII)
_REFUSED = (400, 401, 403, 404, 410, 413, 422, 423)
_MOVED = (301, 307, 308)
_CLOCK_MARGIN = 86400
_PASSES = 3


class _PoliteWire(Wire):
    """Remembers a rate limit, since GitHub bans clients that keep calling through one."""

    _quiet_until = 0.0

    @property
    def pause(self) -> float:
        return max(self._quiet_until - time.monotonic(), 0)

    async def _exchange(self, request: httpx.Request) -> Reply:
        reply = await super()._exchange(request)
        if (wait := _rate_limit(reply)) is not None:
            self._quiet_until = max(self._quiet_until, time.monotonic() + wait)
        return reply


def _rate_limit(reply: Reply) -> float | None:
    """How long to wait, if the reply is a rate limit. Only these signs tell it from a refusal."""
    if reply.status not in (403, 429):
        return None
    if reply.retry_after is not None:
        return reply.retry_after
    spent = reply.headers.get("x-ratelimit-remaining") == "0"
    if spent and (reset := reply.headers.get("x-ratelimit-reset", "")).isdecimal():
        return min(max(float(reset) - time.time(), 1), LONGEST_RETRY_AFTER)
    return 60 if spent or reply.status == 429 or b"rate limit" in reply.body.lower() else None


def _stamp(reference: str) -> str:
    return f"{_OPENING}{reference} -->"


def _fill(template: str, outbound: Outbound) -> str:
    # The added space keeps a lone placeholder as text, and as empty text if it is unset.
    return str(templates.fill_body(f" {template}", outbound.fields))[1:]


class _Forge(Destination):
    _API: ClassVar[str] = ""
    _HEADERS: ClassVar[Mapping[str, str]] = {}
    _DEFAULT_URL: ClassVar[str] = ""
    _QUERY: ClassVar[Mapping[str, str]] = {}
    _NEXT_PAGE: ClassVar[str]

    def __init__(
        self,
        name: str,
        repository: str,
        token: str,
        url: str | None,
        author: str | None,
        texts: Mapping[str, str],
        terms: Terms,
    ) -> None:
        if terms.get("key_window") is not None:
            raise ConfigError("key_window: this server ignores idempotency keys; remove it")
        super().__init__(name, probes=True, **terms)
        url = self._DEFAULT_URL if url is None else url
        templates.check_url("url", url)
        if re.search(r"[?#{]", url):
            raise ConfigError("url: give the server's address alone, with no query or placeholder")
        if not _REPOSITORY.fullmatch(repository):
            raise ConfigError('repository: write it as "owner/name"')
        if not re.fullmatch(r"[!-~]+", token := token.strip()):
            raise ConfigError("token: must be one word of ASCII")
        self._api = url.rstrip("/").removesuffix(self._API) + self._API
        self._issues = f"{self._api}/repos/{repository}/issues"
        self._author, self._texts = author, texts
        self._wire = _PoliteWire({**self._HEADERS, "Authorization": f"Bearer {token}"})

    def _collection(self, outbound: Outbound) -> str:
        """Where the object is created and listed."""
        return self._issues

    def _content(self, outbound: Outbound) -> dict[str, object]:
        """The request's body. Raises `ValueError` if the fields can't make one."""
        text = _fill(self._texts["body"], outbound).replace(_OPENING, "<!-- (quoted) onceward:")
        # On the first line, no open code fence can expose the stamp and no length limit can cut it.
        return {"body": f"{_stamp(outbound.reference)}\n\n{text}"}

    async def _obstacle(self, outbound: Outbound) -> Answer | None:
        """Why the request shouldn't be made."""
        return None

    def check(self, model: type[Effect]) -> None:
        declared = type_of(model)
        for setting, template in self._texts.items():
            used = templates.placeholders(template)
            if unknown := used - declared.roles.keys():
                raise ConfigError(
                    f"{setting}: {declared.name} has no field {min(unknown)}; add it, or set "
                    f"{setting} to a template over {', '.join(declared.roles)}"
                )
            if setting != "body" and used and used <= declared.optional:
                raise ConfigError(
                    f"{setting}: {min(used)} is optional in {declared.name}; require it"
                )

    async def send(self, outbound: Outbound) -> Answer:
        try:
            url, content = self._collection(outbound), values.dumps(self._content(outbound))
        except ValueError as error:
            return Rejected(str(error))
        if pause := self._wire.pause:
            return NotSent("waiting for a rate limit to end", pause)
        if obstacle := await self._obstacle(outbound):
            return obstacle
        headers = {"Content-Type": "application/json"}
        reply = await self._wire.send(outbound, "POST", url, headers, content.encode())
        if not isinstance(reply, Reply):
            return reply
        if reply.status == httpx.codes.CREATED:
            made = self._match(reply.json())
            return Ok(made.id, made.result)
        return self._refusal(reply) or Ambiguous(self._wire.reason(reply))

    def _refusal(self, reply: Reply) -> Rejected | NotSent | None:
        if (wait := _rate_limit(reply)) is not None:
            return NotSent(self._wire.reason(reply), wait)
        if reply.status in _MOVED:
            return Rejected(f"HTTP {reply.status}: it has moved; correct url or repository")
        return Rejected(self._wire.reason(reply)) if reply.status in _REFUSED else None

    async def probe(self, outbound: Outbound) -> Sighting:
        if self._wire.pause:
            return Indeterminate("waiting for a rate limit to end")
        try:
            async with asyncio.timeout(outbound.remaining):
                return await self._look(outbound)
        except TimeoutError:
            return Indeterminate("the scan ran out of time")
        except (ScanFailed, ValueError) as failure:
            return Indeterminate(str(failure))

    async def _look(self, outbound: Outbound) -> Sighting:
        author, stamp = await self._login(), _stamp(outbound.reference)
        query = dict(self._QUERY)
        if outbound.since > _CLOCK_MARGIN:
            start = datetime.fromtimestamp(outbound.since - _CLOCK_MARGIN, UTC)
            query["since"] = f"{start:%Y-%m-%dT%H:%M:%SZ}"
        url = str(httpx.URL(self._collection(outbound), params=query))
        listing = Listing(url, self._NEXT_PAGE)
        matches: dict[int, Match] = {}
        doubt = earlier = None
        for _ in range(_PASSES):
            seen = set()
            async for item in scan(self._wire, listing, url):
                if not isinstance(item.get("id"), int):
                    raise ScanFailed("an item in the list has no id")
                seen.add(item["id"])
                body = str(item.get("body") or "")
                if stamp not in body or item.get("pull_request"):
                    continue
                # Either may be a copy, or ours after an edit or a change of account.
                if str(templates.dig(item, "user.login")).lower() != author.lower():
                    doubt = f"the stamp is on item {item['id']}, which {author} did not write"
                elif not body.lstrip().startswith(stamp):
                    doubt = f"the stamp is on item {item['id']}, but not on its first line"
                else:
                    matches[item["id"]] = self._match(item)
            # Pages are offsets, so a pass skips an item if one that it has read is deleted. It
            # was therefore complete if all that it read is still there in the next pass.
            if not seen or self._NEXT_PAGE == "none" or (earlier and earlier <= seen):
                break
            earlier = seen
        else:
            doubt = "items kept leaving the list during the scan"
        if doubt and not matches:
            return Indeterminate(doubt)
        return sighting_of([matches[key] for key in sorted(matches)])

    async def _login(self) -> str:
        if not self._author:
            try:
                login = templates.dig((await self._wire.get(f"{self._api}/user")).json(), "login")
            except ScanFailed as failure:
                raise ScanFailed(f"can't read the token's user; set author: {failure}") from None
            if not isinstance(login, str) or not login:
                raise ScanFailed("the server did not name the token's user; set author")
            self._author = login
        return self._author

    def _match(self, item: Any) -> Match:
        if not isinstance(item, dict) or not isinstance(item.get("id"), int):
            return Match()
        kept = {"id": item["id"], "number": item.get("number"), "url": item.get("html_url")}
        result = {key: value for key, value in kept.items() if value is not None}
        return Match(str(item["id"]), self._wire.secrets.scrub_json(result))

    async def close(self) -> None:
        await self._wire.close()


class _Issues(_Forge):
    def __init__(
        self,
        name: str,
        repository: str,
        *,
        token: str,
        url: str | None = None,
        author: str | None = None,
        title: str = "{title}",
        body: str = "{body}",
        labels: Sequence[str | int] = (),
        **terms: Unpack[Terms],
    ) -> None:
        texts = {"title": title, "body": body}
        super().__init__(name, repository, token, url, author, texts, terms)
        kind, what = (int, "ids") if isinstance(self, _Gitea) else (str, "names")
        if isinstance(labels, str) or not all(type(label) is kind for label in labels):
            raise ConfigError(f"labels: this server takes a list of label {what}")
        self._labels = {"labels": [*labels]} if labels else {}

    def _content(self, outbound: Outbound) -> dict[str, object]:
        title = " ".join(_fill(self._texts["title"], outbound).split())
        return {"title": title, **super()._content(outbound), **self._labels}


class _Comments(_Forge):
    def __init__(
        self,
        name: str,
        repository: str,
        *,
        token: str,
        url: str | None = None,
        author: str | None = None,
        issue: str = "{issue}",
        body: str = "{body}",
        **terms: Unpack[Terms],
    ) -> None:
        texts = {"issue": issue, "body": body}
        super().__init__(name, repository, token, url, author, texts, terms)
        if not templates.placeholders(issue) and not issue.isdecimal():
            raise ConfigError('issue: give a number, or a field such as "{issue}"')

    def _issue(self, outbound: Outbound) -> str:
        number = _fill(self._texts["issue"], outbound)
        if not re.fullmatch(r"[1-9][0-9]{0,17}", number):
            raise ValueError("the issue must be given as a positive whole number")
        return f"{self._issues}/{number}"

    def _collection(self, outbound: Outbound) -> str:
        return f"{self._issue(outbound)}/comments"

    def _content(self, outbound: Outbound) -> dict[str, object]:
        # The server can't refuse this for us: it would see the stamp.
        if not _fill(self._texts["body"], outbound).strip():
            raise ValueError("the comment is empty")
        return super()._content(outbound)


class _GitHub(_Forge):
    _HEADERS: ClassVar[Mapping[str, str]] = {
        "Accept": "application/vnd.github+json",
        "X-GitHub-Api-Version": "2022-11-28",
    }
    _DEFAULT_URL = GITHUB_URL
    _NEXT_PAGE = "header:Link"


class _Gitea(_Forge):
    _API = "/api/v1"


class GitHubIssues(_Issues, _GitHub):
    """Opens an issue on GitHub. The options are in docs/github.md."""

    _QUERY: ClassVar[Mapping[str, str]] = {
        "state": "all",
        "sort": "created",
        "direction": "desc",
        "per_page": "100",
    }


class GitHubComments(_Comments, _GitHub):
    """Comments on a GitHub issue or pull request. The options are in docs/github.md."""

    _QUERY: ClassVar[Mapping[str, str]] = {"per_page": "100"}


class GiteaIssues(_Issues, _Gitea):
    """Opens an issue on the Gitea server at `url`. The options are in docs/github.md."""

    _QUERY: ClassVar[Mapping[str, str]] = {"state": "all", "type": "issues", "limit": "50"}
    # Gitea's links name its public address, which need not be the one that we use.
    _NEXT_PAGE = "page:page"


class GiteaComments(_Comments, _Gitea):
    """Comments on a Gitea issue or pull request. The options are in docs/github.md."""

    _NEXT_PAGE = "none"

    async def _obstacle(self, outbound: Outbound) -> Answer | None:
        # A comment on a missing issue gets a 500, which would leave the effect in doubt for good.
        reply = await self._wire.send(outbound, "GET", self._issue(outbound), {}, b"")
        if not isinstance(reply, Reply):
            return NotSent(reply.reason)
        if reply.status == httpx.codes.OK:
            return None
        return self._refusal(reply) or NotSent(self._wire.reason(reply))
