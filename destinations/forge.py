"""Issues and comments on GitHub and Gitea, found again by a stamp on the body's first line."""

import re
import time
from collections.abc import Callable, Mapping, Sequence
from datetime import UTC, datetime
from typing import Annotated, Any, Required, Unpack

import httpx
from pydantic import AfterValidator

from onceward.core.model.answers import Ambiguous, Answer, Match, NotSent, Ok, Rejected
from onceward.core.model.declaration import DestinationOptions
from onceward.core.model.effects import Effect, type_of
from onceward.core.options import Mistake, checked, list_of, option, required, within
from onceward.core.values import dig
from onceward.destinations._http import templates
from onceward.destinations._http.auth import Token, bearer
from onceward.destinations._http.destination import WireDestination
from onceward.destinations._http.paging import Listing, scan
from onceward.destinations._http.templates import HttpUrl, Text
from onceward.destinations._http.wire import Reply, Request, ScanFailed, Wire
from onceward.destinations.base import Outbound

_OPENING = "<!-- onceward:"
_REPOSITORY = re.compile(r"(?!\.+/)[\w.-]+/(?!\.+$)[\w.-]+", re.ASCII)
_REFUSED = (400, 413, 422, 423)
_MISSING = (301, 307, 308, 404, 410)
# About the token or the repository's address, until the issue alone is seen to be missing.
_ABOUT_US = (*_MISSING, 401, 403, 407)
_ABOUT_THE_ISSUE = re.compile(rb"\b(locked|archived)\b", re.IGNORECASE)
_CLOCK_MARGIN = 86400
_PASSES = 3
_LIMITED = "waiting for a rate limit to end"


class _RateLimitedWire(Wire):
    """Remembers a rate limit, since GitHub bans clients that keep calling through one."""

    _quiet_until = 0.0

    @property
    def pause(self) -> float:
        return max(self._quiet_until - time.monotonic(), 0)

    async def _exchange(self, request: Request, begin: Callable[[], None] | None) -> Reply:
        reply = await super()._exchange(request, begin)
        if (wait := _rate_limit(reply)) is not None:
            self._quiet_until = max(self._quiet_until, time.monotonic() + min(wait, 86400))
        return reply


def _rate_limit(reply: Reply) -> float | None:
    """How long to wait, if the reply is a rate limit. Only these signs tell it from a refusal."""
    if reply.status == 422 and b"submitted too quickly" in reply.body:
        return 60
    if reply.status not in (403, 429):
        return None
    if reply.retry_after is not None:
        return reply.retry_after
    spent = reply.headers.get("x-ratelimit-remaining") == "0"
    if spent and (reset := reply.headers.get("x-ratelimit-reset", "")).isdecimal():
        return max(float(reset[:12]) - time.time(), 1)
    return 60 if spent or reply.status == 429 or b"rate limit" in reply.body.lower() else None


def _stamp(reference: str) -> str:
    return f"{_OPENING}{reference} -->"


def _fill(template: str, outbound: Outbound) -> str:
    return templates.fill_text(template, outbound.fields)


def _server_url(url: str) -> str:
    if re.search(r"[?#{]", url):
        raise Mistake("give the server's address alone, with no query or placeholder")
    return url


def _issue_template(issue: str) -> str:
    if not templates.placeholders(issue) and not issue.isdecimal():
        raise Mistake('give a number, or a field such as "{issue}"')
    return issue


class _ForgeOptions(DestinationOptions, total=False):
    token: Required[Annotated[Token, required("A token that may read and write issues.")]]
    url: Annotated[
        Annotated[HttpUrl, AfterValidator(_server_url)] | None,
        option(None, "The API's root. Gitea needs it."),
    ]
    author: Annotated[str | None, option(None, "The login that the token writes as.")]
    body: Annotated[Text, option("{body}", "A template over the effect's fields.")]


class IssueOptions(_ForgeOptions, total=False):
    title: Annotated[Text, option("{title}", "A template over the effect's fields.")]
    labels: Annotated[
        Sequence[str | int],
        list_of(str | int, "a list of labels"),
        option((), "Names on GitHub, and ids on Gitea."),
    ]


class CommentOptions(_ForgeOptions, total=False):
    issue: Annotated[
        str,
        AfterValidator(_issue_template),
        option("{issue}", "A template that gives the issue's number."),
    ]


class _Forge(WireDestination):
    _API = ""
    _HEADERS: Mapping[str, str] = {}
    _DEFAULT_URL = ""
    _QUERY: Mapping[str, str] = {}
    _NEXT_PAGE: str
    _TOTAL: str | None = None
    _wire: _RateLimitedWire

    def __init__(self, name: str, repository: str, options: _ForgeOptions) -> None:
        if options["key_window"] is not None:
            raise Mistake("key_window", "this server ignores idempotency keys; remove it")
        wire = _RateLimitedWire(self._HEADERS, (), bearer(options["token"]))
        super().__init__(name, wire, options, probes=True)
        with within("url"):
            url = templates.check_url(options["url"] or self._DEFAULT_URL)
        if not _REPOSITORY.fullmatch(repository):
            raise Mistake("repository", 'write it as "owner/name"')
        self._api = url.rstrip("/").removesuffix(self._API) + self._API
        self._repository = f"{self._api}/repos/{repository}"
        self._issues = f"{self._repository}/issues"
        self._author, self._texts = options["author"], {"body": options["body"]}

    def _collection(self, outbound: Outbound) -> str:
        """Where the object is created and listed."""
        return self._issues

    def _content(self, outbound: Outbound) -> dict[str, object]:
        """The request's body. Raises `ValueError` if the fields can't make one."""
        text = _fill(self._texts["body"], outbound).replace(_OPENING, "<!-- (quoted) onceward:")
        # On the first line, no open code fence can expose the stamp and no length limit can cut it.
        return {"body": f"{_stamp(outbound.reference)}\n\n{text}"}

    async def _preflight(self, outbound: Outbound) -> Answer | None:
        pause = self._wire.pause
        return NotSent(_LIMITED, pause) if pause else None

    def check(self, model: type[Effect]) -> None:
        declared = type_of(model)
        for setting, template in self._texts.items():
            used = templates.placeholders(template)
            if unknown := used - declared.roles.keys():
                raise Mistake(
                    setting,
                    f"{declared.name} has no field {min(unknown)}; add it, or set "
                    f"{setting} to a template over {', '.join(declared.roles)}",
                )
            if setting != "body" and used and used <= declared.optional:
                raise Mistake(setting, f"{min(used)} is optional in {declared.name}; require it")

    def request(self, outbound: Outbound) -> Request:
        return "POST", self._collection(outbound), *templates.as_json(self._content(outbound))

    def classify(self, reply: Reply) -> Answer:
        if reply.status == httpx.codes.CREATED and (made := self._match(reply.json())).id:
            return Ok(made.id, made.result)
        return self._refusal(reply) or Ambiguous(self._wire.reason(reply))

    def _refusal(self, reply: Reply) -> Rejected | NotSent | None:
        reason, status = self._wire.reason(reply), reply.status
        if (wait := _rate_limit(reply)) is not None:
            return NotSent(reason, wait)
        if status in _REFUSED or (status == 403 and _ABOUT_THE_ISSUE.search(reply.body)):
            return Rejected(reason)
        if status not in _ABOUT_US:
            return None
        moved = "; it has moved" if status < 400 else ""
        return NotSent(f"{reason}{moved}; check the token, url and repository")

    async def _find(self, outbound: Outbound, matches: dict[str, Match]) -> None:
        if self._wire.pause:
            raise ScanFailed(_LIMITED)
        author, stamp = await self._login(), _stamp(outbound.reference)
        query = dict(self._QUERY)
        if outbound.since > _CLOCK_MARGIN:
            start = datetime.fromtimestamp(outbound.since - _CLOCK_MARGIN, UTC)
            query["since"] = f"{start:%Y-%m-%dT%H:%M:%SZ}"
        url = str(httpx.URL(self._collection(outbound), params=query))
        listing = Listing(url, self._NEXT_PAGE, total=self._TOTAL)
        doubt = earlier = None
        for _ in range(_PASSES):
            seen = set()
            async for item in scan(self._wire, listing, url):
                if not (self._match(item).id and "body" in item):
                    raise ScanFailed("an item in the list has no id or no body")
                seen.add(item["id"])
                body = str(item.get("body") or "")
                if stamp not in body or item.get("pull_request"):
                    continue
                # Either may be a copy, or ours after an edit or a change of account.
                if str(dig(item, "user.login")).lower() != author.lower():
                    doubt = f"the stamp is on item {item['id']}, which {author} did not write"
                elif not body.lstrip().startswith(stamp):
                    doubt = f"the stamp is on item {item['id']}, but not on its first line"
                else:
                    matches[str(item["id"])] = self._match(item)
            # Pages are offsets, so a pass skips an item if one that it has read is deleted. It
            # was therefore complete if all that it read is still there in the next pass.
            if not seen or self._NEXT_PAGE == "none" or (earlier and earlier <= seen):
                break
            earlier = seen
        else:
            doubt = "items kept leaving the list during the scan"
        if doubt and not matches:
            raise ScanFailed(doubt)
        for key in sorted(matches, key=int):  # The oldest first.
            matches[key] = matches.pop(key)

    async def _login(self) -> str:
        if not self._author:
            try:
                login = dig((await self._wire.get(f"{self._api}/user")).json(), "login")
            except ScanFailed as failure:
                raise ScanFailed(f"can't read the token's user; set author: {failure}") from None
            if not isinstance(login, str) or not login:
                raise ScanFailed("the server did not name the token's user; set author")
            self._author = login
        return self._author

    def _match(self, item: Any) -> Match:
        if type(dig(item, "id")) is not int:  # Unlike `number`, it is unique on the server.
            return Match()
        kept = {"id": item["id"], "number": item.get("number"), "url": item.get("html_url")}
        result = {key: value for key, value in kept.items() if value is not None}
        return Match(str(item["id"]), result)


class _Issues(_Forge):
    def __init__(self, name: str, repository: str, **options: Unpack[IssueOptions]) -> None:
        options = checked(IssueOptions, options)
        super().__init__(name, repository, options)
        self._texts = {"title": options["title"], **self._texts}
        labels = options["labels"]
        kind, what = (int, "ids") if isinstance(self, _Gitea) else (str, "names")
        if not all(type(label) is kind for label in labels):
            raise Mistake("labels", f"this server takes a list of label {what}")
        self._labels = {"labels": labels} if labels else {}

    def _content(self, outbound: Outbound) -> dict[str, object]:
        title = " ".join(_fill(self._texts["title"], outbound).split())
        return {"title": title, **super()._content(outbound), **self._labels}


class _Comments(_Forge):
    def __init__(self, name: str, repository: str, **options: Unpack[CommentOptions]) -> None:
        options = checked(CommentOptions, options)
        super().__init__(name, repository, options)
        self._texts = {"issue": options["issue"], **self._texts}

    async def _answer(self, outbound: Outbound, reply: Reply) -> Answer:
        return await self._issue_is_missing(outbound, reply) or self.classify(reply)

    async def _issue_is_missing(self, outbound: Outbound, reply: Reply) -> Rejected | None:
        """A token that may not write, or can't see the repository, gets the same statuses."""
        if reply.status not in _MISSING:
            return None
        repository = await self._wire.send(outbound, "GET", self._repository, {}, b"")
        issue = await self._wire.send(outbound, "GET", self._issue(outbound), {}, b"")
        visible = isinstance(repository, Reply) and self._match(repository.json()).id
        if visible and isinstance(issue, Reply) and issue.status in _MISSING:
            return Rejected(f"the issue is missing or has moved (HTTP {reply.status})")
        return None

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
    _HEADERS = {"Accept": "application/vnd.github+json", "X-GitHub-Api-Version": "2022-11-28"}
    _DEFAULT_URL = "https://api.github.com"
    _NEXT_PAGE = "header:Link"


class _Gitea(_Forge):
    _API, _TOTAL = "/api/v1", "header:X-Total-Count"


class GitHubIssues(_Issues, _GitHub):
    """Opens an issue on GitHub. See docs/reference/destinations.md."""

    _QUERY = {"state": "all", "sort": "created", "direction": "desc", "per_page": "100"}


class GitHubComments(_Comments, _GitHub):
    """Comments on a GitHub issue or pull request. See docs/reference/destinations.md."""

    _QUERY = {"per_page": "100"}


class GiteaIssues(_Issues, _Gitea):
    """Opens an issue on the Gitea server at `url`. See docs/reference/destinations.md."""

    _QUERY = {"state": "all", "type": "issues", "limit": "50"}
    # Gitea's links name its public address, which need not be the one that we use.
    _NEXT_PAGE = "page:page"


class GiteaComments(_Comments, _Gitea):
    """Comments on a Gitea issue or pull request. See docs/reference/destinations.md."""

    _NEXT_PAGE = "none"

    async def _preflight(self, outbound: Outbound) -> Answer | None:
        if refusal := await super()._preflight(outbound):
            return refusal
        # A comment on a missing issue gets a 500, which would leave the effect in doubt for good.
        reply = await self._wire.send(outbound, "GET", self._issue(outbound), {}, b"")
        if not isinstance(reply, Reply):
            return NotSent(reply.reason)
        if reply.status == httpx.codes.OK:
            return None
        refusal = self._refusal(reply) or NotSent(self._wire.reason(reply))
        return await self._issue_is_missing(outbound, reply) or refusal
