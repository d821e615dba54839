"""A destination declared as an HTTP request, and optionally a list in which to look."""

from collections.abc import AsyncIterator, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Any, Unpack

from onceward.core.errors import ConfigError
from onceward.core.model.answers import Answer, Flaw, Indeterminate, Match
from onceward.core.model.declaration import DestinationOptions, Duration, Progress, status_word
from onceward.core.model.effects import Effect, type_of
from onceward.core.values import dig
from onceward.destinations._http import templates
from onceward.destinations._http.accounts import Account, accounts_of
from onceward.destinations._http.auth import Auth, Source
from onceward.destinations._http.conditions import Rule
from onceward.destinations._http.destination import WireDestination
from onceward.destinations._http.lookup import Lookup
from onceward.destinations._http.paging import PAGING_FORMS, Listing, scan
from onceward.destinations._http.replies import Reader, as_reply, statuses
from onceward.destinations._http.templates import BUILT_IN
from onceward.destinations._http.wire import HEADER, HEADER_NAME, Reply, Request, ScanFailed, Wire
from onceward.destinations.base import Outbound
from onceward.destinations.secrets import Secrets

__all__ = ["PAGING_FORMS", "Decimals", "Encoding", "HttpDestination", "Idempotency", "Listing"]


class Encoding(StrEnum):
    JSON = "json"
    FORM = "form"


class Decimals(StrEnum):
    """How a decimal field is written in JSON. Either way, every digit is kept."""

    STRING = "string"
    NUMBER = "number"


@dataclass(frozen=True)
class Idempotency:
    """The destination honours a key for this long, or "forever" if it keeps a name unique."""

    window: Duration
    header: str = ""
    """By default `Idempotency-Key`, unless the key goes in the body."""
    conflicts: Collection[int] = (409,)
    """Statuses for "key in use" or "key mismatch", which show that a request did arrive."""
    field: str | None = None
    """The key goes at this path in the body."""

    def __post_init__(self) -> None:
        if not (self.header or self.field):
            object.__setattr__(self, "header", "Idempotency-Key")


class HttpDestination(WireDestination):
    """Sends an effect's fields in one HTTP request. The options are in docs/http.md."""

    reads_by_id = True

    def __init__(
        self,
        name: str,
        url: str,
        *,
        method: str = "POST",
        encoding: Encoding = Encoding.JSON,
        decimals: Decimals = Decimals.STRING,
        headers: Mapping[str, str] | None = None,
        auth: Auth | Mapping[str, Any] | Source | None = None,
        ca_file: str | None = None,
        scopes: Mapping[str, Any] | None = None,
        secrets: Collection[str] = (),
        body: Mapping[str, Any] | None = None,
        wrap: str | None = None,
        reference_field: str | None = None,
        reference_header: str | None = None,
        id_field: str | None = None,
        replies: Sequence[Rule | Mapping[str, Any]] = (),
        ok: Collection[int] = (200, 201, 204),
        rejected: Collection[int] = (),
        not_sent: Collection[int] = (),
        idempotency: Idempotency | None = None,
        probe: Listing | None = None,
        sweep: Listing | None = None,
        **options: Unpack[DestinationOptions],
    ) -> None:
        if idempotency:
            options["key_window"] = idempotency.window
        elif options.get("key_window") is not None:
            raise ConfigError("key_window: use `idempotency`, which also names the header")
        super().__init__(name, probes=probe is not None, lists=sweep is not None, **options)
        templates.check_url("url", url)
        self._follow_url = self.declaration.progress and self.declaration.progress.url
        templates.check_url("progress.url", self._follow_url or url)
        self._method = method.strip().upper()
        if self._method not in ("POST", "PUT", "PATCH", "DELETE"):
            raise ConfigError("method: must be POST, PUT, PATCH or DELETE")
        self._encode = (
            templates.as_form if Encoding(encoding) is Encoding.FORM else templates.as_json
        )
        self._decimals, self._body, self._wrap = Decimals(decimals), body, wrap
        key, key_field = idempotency, idempotency and idempotency.field
        key_header = key and key.header
        self._stamp_headers = [name for name in (reference_header, key_header) if name]
        self._stamp_fields = [path for path in (reference_field, key_field) if path]
        for path in self._stamp_fields if body is not None and not wrap else ():
            if isinstance(holder := dig(body, path.rpartition(".")[0]), str) and "{" not in holder:
                raise ConfigError(f"body: has no place for the reference at {path}")
        for header in self._stamp_headers:
            if not HEADER_NAME.fullmatch(header):
                raise ConfigError(f"{header!r} can't name a header; use letters, digits and -")
        by_status = statuses(ok, rejected, not_sent, key.conflicts if key else ())
        self.reader = Reader(replies or (), id_field, self.declaration.progress, by_status)
        self.declares_id = self.reader.needs_id
        self.id_field = "id" if self.reader.id_field.startswith(HEADER) else self.reader.id_field
        ca_file = ca_file and str(ca_file)
        self._accounts = accounts_of(
            url, headers or {}, auth, scopes or {}, Secrets(secrets), ca_file
        )
        self._wire = self._accounts[""].wire
        self._probe, self._sweep = (self._lookup(it) if it else None for it in (probe, sweep))
        if sweep and templates.placeholders([sweep.url, sweep.body, sweep.match]):
            raise ConfigError("sweep.url: lists every object, so it takes no {placeholder}")
        by_facts = bool(probe and probe.match)
        one_scope = by_facts and not self._tells_scopes_apart(probe)
        tables = list((scopes or {}).values())
        if one_scope and any(tables.count(it) > 1 for it in tables):
            raise ConfigError(
                "probe.match: can't tell apart scopes that share an account; add {scope}"
            )
        self.declaration = replace(
            self.declaration, accounts=tuple(scopes or ()), one_scope=one_scope, by_facts=by_facts
        )

    @staticmethod
    def _tells_scopes_apart(probe: Listing | None) -> bool:
        asked = templates.placeholders(probe and [probe.url, probe.body])
        return "scope" in asked or not templates.placeholders(probe and probe.match).isdisjoint(
            BUILT_IN
        )

    def _lookup(self, listing: Listing) -> Lookup:
        path = listing.reference_field or next(iter(self._stamp_fields), None)
        templated = "reference" in templates.placeholders([self._accounts[""].url, self._body])
        addressed = listing.one and "reference" in templates.placeholders(
            [listing.url, listing.body]
        )
        stamped = self._stamp_fields or self._stamp_headers or templated
        if not (listing.match or (stamped and (path or addressed))):
            raise ConfigError(
                "reference_field: a probe can find only a reference that was sent; "
                "name the field that carries it"
            )
        listing = replace(listing, id_field=listing.id_field or self.id_field)
        by_address = bool(addressed and not listing.reference_field)
        return Lookup(listing, path, self.declaration.reference_style, by_address)

    @property
    def looks_at(self) -> str:
        return str(self._probe or "")

    def check(self, model: type[Effect]) -> None:
        declared, probe = type_of(model), self._probe and self._probe.listing
        needed = [[it.url for it in self._accounts.values()], probe and [probe.url, probe.match]]
        needed.append([(self._follow_url or "").replace("{destination_id}", "")])
        used = templates.placeholders([needed, self._body, probe and probe.body])
        if unknown := used - declared.roles.keys() - BUILT_IN:
            raise ConfigError(
                f"{{{min(unknown)}}} is not a field of {declared.name}; "
                f"use one of {', '.join([*declared.roles, *sorted(BUILT_IN)])}"
            )
        if unset := templates.placeholders(needed) & declared.optional:
            raise ConfigError(f"url: {min(unset)} is optional in {declared.name}; require it")
        if clash := used & BUILT_IN & declared.roles.keys():
            raise ConfigError(f"{{{min(clash)}}} is both built in and a field; rename the field")
        taken = declared.roles.keys() & set(self._stamp_fields)
        if self._body is None and not self._wrap and taken:
            raise ConfigError(
                f"reference_field: would overwrite the field {min(taken)} of {declared.name}; "
                "choose another"
            )
        if (
            probe
            and probe.match
            and (left := {*declared.identity} - templates.placeholders(probe.match))
        ):
            raise ConfigError(
                f"probe.match: leaves out {{{min(left)}}}, so it would take another effect of "
                f"{declared.name} for this one; use every identity field"
            )

    def request(self, outbound: Outbound) -> Request:
        known = self._known(outbound)
        fields = {field: known[field] for field in outbound.fields if field not in BUILT_IN}
        body = (
            {**outbound.fields, **fields}
            if self._body is None
            else templates.fill_body(self._body, known)
        )
        if self._wrap:
            body = templates.planted(None, self._wrap, body)
        for path in self._stamp_fields:
            body = templates.planted(body, path, outbound.reference)
        headers, content = self._encode(body)
        headers |= dict.fromkeys(self._stamp_headers, outbound.reference)
        return (
            self._method,
            templates.fill_url(self._account(outbound).url, known),
            headers,
            content,
        )

    def classify(self, reply: Reply) -> Answer:
        return self.reader.answer([reply], reply.json(), self._wire.reason(reply))

    async def list(self) -> Sequence[Match] | Indeterminate:
        if (lookup := self._sweep) is None:
            return await super().list()

        async def everything() -> Sequence[Match]:
            matches = {}
            for pattern in self.declaration.accounts or [""]:
                async for item in self._scan(lookup, self._accounts[pattern], {}):
                    found = self._match(item, lookup, lookup.stamp_on(item))
                    matches[found.id] = found
            return [*map(self._scrubbed, matches.values())]

        return await self._within(self.declaration.probe_timeout, everything())

    async def close(self) -> None:
        for account in self._accounts.values():
            await account.wire.close()

    async def _find(self, outbound: Outbound, matches: dict[str, Match]) -> None:
        if outbound.destination_id and (progress := self.declaration.progress):
            matches[outbound.destination_id] = await self._read(outbound, progress)
            return
        if (lookup := self._probe) is None:
            raise ScanFailed(f"{self.name} has no probe")
        misread, known = False, self._known(outbound)
        exact = known | outbound.fields | {"reference": outbound.reference}
        async for item in self._scan(lookup, self._account(outbound), known):
            if lookup.is_ours(item, exact):
                made = self._match(item, lookup, outbound.reference)
                matches[made.id or templates.flattened(item)] = made
            else:
                misread |= lookup.listing.one or lookup.is_misread(item, outbound.reference)
        if misread and not matches:
            raise ScanFailed(f"an item may be ours, but it does not say so at {lookup}")

    async def _read(self, outbound: Outbound, progress: Progress) -> Match:
        account = self._account(outbound)
        known = self._known(outbound) | {"destination_id": outbound.destination_id}
        url = templates.fill_url(account.follow(self._follow_url or ""), known)
        reply = await account.wire.read(("GET", url, {}, b""))
        result = reply.json()
        if reply.status >= 400:
            raise ScanFailed(account.wire.reason(reply))
        if (status := dig(result, progress.field)) is None:
            raise ScanFailed(f"no status at {progress.field!r}: {account.wire.reason(reply)}")
        return Match(outbound.destination_id, result, status=status_word(status))

    def _scan(
        self, lookup: Lookup, account: Account, known: Mapping[str, object]
    ) -> AsyncIterator[dict[str, Any]]:
        listing = lookup.listing
        url = templates.fill_url(account.follow(listing.url), known)
        body = None if listing.method == "GET" else templates.fill_body(listing.body or {}, known)
        return scan(account.wire, listing, url, body, self._encode)

    def _account(self, outbound: Outbound) -> Account:
        if (pattern := self.declaration.account(outbound.subject.scope)) is None:
            raise ScanFailed("its scope has no credentials any more")
        return self._accounts[pattern]

    def _wire_for(self, outbound: Outbound) -> Wire:
        return self._account(outbound).wire

    def _known(self, outbound: Outbound) -> dict[str, Any]:
        fields = templates.fields_of(outbound, decimals_as_text=self._decimals is Decimals.STRING)
        return fields | templates.built_in(outbound)

    def _match(self, item: Any, lookup: Lookup, reference: str | None) -> Match:
        found = templates.id_at(item, lookup.listing.id_field) if lookup.listing.id_field else None
        void = any(it.holds(as_reply(item)) for it in lookup.listing.ignore)
        suspect = self.reader.suspects(item, by_facts=lookup.facts)
        flaw = Flaw.IGNORED if void else Flaw.SUSPECT if suspect else None
        return Match(found, item, reference, flaw=flaw)
