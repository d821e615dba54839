"""A destination declared as an HTTP request, and optionally a list in which to look."""

from collections.abc import AsyncIterator, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Annotated, Any, Unpack

from pydantic import AfterValidator, Field, Strict

from onceward.core.model.answers import Answer, Indeterminate, Match
from onceward.core.model.declaration import (
    DestinationOptions,
    Duration,
    KeyLifetime,
    Progress,
    status_word,
)
from onceward.core.model.effects import Effect, EffectType, type_of
from onceward.core.options import (
    Expanded,
    Mistake,
    check_fields,
    checked,
    checked_as,
    instance_or_table,
    list_of,
    option,
    within,
)
from onceward.core.values import dig
from onceward.destinations._http import templates
from onceward.destinations._http.accounts import Account, ScopeTable, accounts_of
from onceward.destinations._http.auth import AnyAuth
from onceward.destinations._http.conditions import Rules, Statuses
from onceward.destinations._http.destination import WireDestination
from onceward.destinations._http.lookup import Lookup
from onceward.destinations._http.paging import Listing, scan
from onceward.destinations._http.replies import Reader, statuses
from onceward.destinations._http.templates import BUILT_IN, Body
from onceward.destinations._http.wire import HEADER, Reply, Request, ScanFailed, Wire, header_name
from onceward.destinations.base import Outbound
from onceward.destinations.secrets import Secrets
from onceward.destinations.tls import CaFile

__all__ = ["HttpDestination", "HttpOptions", "Idempotency", "Listing"]


class Encoding(StrEnum):
    JSON = "json"
    FORM = "form"


class Decimals(StrEnum):
    """How a decimal field is written in JSON. Either way, every digit is kept."""

    STRING = "string"
    NUMBER = "number"


def _method(given: str) -> str:
    if (method := given.strip().upper()) not in ("POST", "PUT", "PATCH", "DELETE"):
        raise Mistake("must be POST, PUT, PATCH or DELETE")
    return method


_HeaderName = Annotated[str, AfterValidator(lambda name: name and header_name(name))]


@dataclass(frozen=True)
class Idempotency:
    """The destination honours a key for this long, or "forever" if it keeps a name unique."""

    window: Annotated[
        KeyLifetime, Field(description='How long a key is honoured, such as "24h" or "forever".')
    ]
    header: Annotated[
        _HeaderName, Field(description="By default Idempotency-Key, unless `field` is given.")
    ] = ""
    conflicts: Annotated[
        Statuses, Field(description="Statuses for a key in use, which leave the send in doubt.")
    ] = (409,)
    field: Annotated[
        str | None, Field(description="The path in the body at which the key goes.")
    ] = None

    def __post_init__(self) -> None:
        check_fields(self)
        if not (self.header or self.field):
            object.__setattr__(self, "header", "Idempotency-Key")


_AnyListing = Annotated[Listing | None, instance_or_table(Listing)]


class HttpOptions(DestinationOptions, total=False):
    method: Annotated[str, AfterValidator(_method), option("POST", "POST, PUT, PATCH or DELETE.")]
    encoding: Annotated[Encoding, Strict(False), option("json", "How the body is written.")]
    decimals: Annotated[Decimals, Strict(False), option("string", "How JSON holds a decimal.")]
    headers: Annotated[
        Mapping[str, Expanded] | None, option(None, "Sent with every send, probe and sweep.")
    ]
    auth: Annotated[AnyAuth, option(None, "Credentials that are not a fixed header.")]
    ca_file: CaFile
    scopes: Annotated[
        Mapping[str, Any] | None,
        checked_as(Mapping[str, ScopeTable] | None),
        option(None, "Other credentials, by a pattern of scopes."),
    ]
    secrets: Annotated[
        Collection[str],
        list_of(Expanded, 'a list such as ["${TOKEN}"]'),
        option((), "More credentials to hide, such as one that is written in the file."),
    ]
    body: Annotated[Body | None, option(None, "A template for the body, in place of the fields.")]
    wrap: Annotated[str | None, option(None, "A path under which the body is put.")]
    reference_field: Annotated[
        str | None, option(None, "The path at which the reference is added, after wrapping.")
    ]
    reference_header: Annotated[
        _HeaderName | None, option(None, "A header that carries the reference.")
    ]
    id_field: Annotated[
        str | None, option(None, 'The path of the new id in the reply, or "header:NAME".')
    ]
    replies: Annotated[Rules, option((), "What replies prove, tried in order before the statuses.")]
    ok: Annotated[Statuses, option((200, 201, 204), "It happened.")]
    rejected: Annotated[Statuses, option((), "Nothing happened, and trying again is useless.")]
    not_sent: Annotated[Statuses, option((), "Nothing happened; try again.")]
    idempotency: Annotated[
        Idempotency | None,
        instance_or_table(Idempotency),
        option(None, "Says that the provider honours idempotency keys."),
    ]
    probe: Annotated[_AnyListing, option(None, "Where to look for one reference.")]
    sweep: Annotated[_AnyListing, option(None, "How to list every object.")]


class HttpDestination(WireDestination):
    """Sends an effect's fields in one HTTP request. The options are in docs/reference/http.md."""

    reads_by_id = True

    def __init__(self, name: str, url: str, **options: Unpack[HttpOptions]) -> None:
        options = checked(HttpOptions, options)
        with within("url"):
            templates.check_url(url)
        options["key_window"] = _key_window(options)
        probe, sweep, scopes = options["probe"], options["sweep"], options["scopes"] or {}
        ca_file = str(options["ca_file"]) if options["ca_file"] else None
        secrets = Secrets(options["secrets"])
        self._accounts = accounts_of(
            url, options["headers"] or {}, options["auth"], scopes, secrets, ca_file
        )
        wire = self._accounts[""].wire
        super().__init__(name, wire, options, probes=probe is not None, lists=sweep is not None)
        self._set_up_request(options)
        self._set_up_replies(options)
        self._probe = self._lookup(probe) if probe else None
        self._sweep = self._lookup(sweep) if sweep else None
        if sweep and templates.placeholders([sweep.url, sweep.body, sweep.match]):
            raise Mistake("sweep", "url", "lists every object, so it takes no {placeholder}")
        self._declare_accounts(scopes, probe)

    def _set_up_request(self, options: HttpOptions) -> None:
        self._method, self._decimals = options["method"], options["decimals"]
        self._body, self._wrap = options["body"], options["wrap"]
        as_form = options["encoding"] is Encoding.FORM
        self._encode = templates.as_form if as_form else templates.as_json
        headers, paths = [options["reference_header"]], [options["reference_field"]]
        if key := options["idempotency"]:
            headers.append(key.header)
            paths.append(key.field)
        self._stamp_headers = [header for header in headers if header]
        self._stamp_fields = [path for path in paths if path]
        if self._body is not None and not self._wrap:
            for path in self._stamp_fields:
                parent = dig(self._body, path.rpartition(".")[0])
                if isinstance(parent, str) and "{" not in parent:
                    raise Mistake("body", f"has no place for the reference at {path}")

    def _set_up_replies(self, options: HttpOptions) -> None:
        progress = self.declaration.progress
        self._follow_url = progress.url if progress else None
        if self._follow_url:
            with within("progress", "url"):
                templates.check_url(self._follow_url)
        conflicts = key.conflicts if (key := options["idempotency"]) else ()
        by_status = statuses(options["ok"], options["rejected"], options["not_sent"], conflicts)
        self.reader = Reader(options["replies"], options["id_field"], progress, by_status)
        self.declares_id = self.reader.needs_id
        self.id_field = "id" if self.reader.id_field.startswith(HEADER) else self.reader.id_field

    def _declare_accounts(self, scopes: Mapping[str, ScopeTable], probe: Listing | None) -> None:
        by_facts = bool(probe and probe.match)
        one_scope = by_facts and probe is not None and not _tells_scopes_apart(probe)
        tables = list(scopes.values())
        if one_scope and any(tables.count(it) > 1 for it in tables):
            raise Mistake(
                "probe", "match", "can't tell apart scopes that share an account; add {scope}"
            )
        self.declaration = replace(
            self.declaration, accounts=tuple(scopes), one_scope=one_scope, by_facts=by_facts
        )

    def _lookup(self, listing: Listing) -> Lookup:
        path = listing.reference_field or next(iter(self._stamp_fields), None)
        in_request = "reference" in templates.placeholders([self._accounts[""].url, self._body])
        is_sent = self._stamp_fields or self._stamp_headers or in_request
        in_probe = "reference" in templates.placeholders([listing.url, listing.body])
        fetched_by_it = listing.one and in_probe
        if not (listing.match or (is_sent and (path or fetched_by_it))):
            raise Mistake(
                "reference_field",
                "a probe can find only a reference that was sent; name the field that carries it",
            )
        listing = replace(listing, id_field=listing.id_field or self.id_field)
        by_address = fetched_by_it and not listing.reference_field
        return Lookup(listing, path, self.declaration.reference_style, by_address)

    @property
    def looks_at(self) -> str:
        return str(self._probe or "")

    def check(self, model: type[Effect]) -> None:
        declared = type_of(model)
        # An optional field can be left out of a body, but not out of an address or a match.
        needed = templates.placeholders([account.url for account in self._accounts.values()])
        needed |= templates.placeholders(self._follow_url) - {"destination_id"}
        in_bodies = templates.placeholders(self._body)
        probe = self._probe.listing if self._probe else None
        if probe:
            needed |= templates.placeholders([probe.url, probe.match])
            in_bodies |= templates.placeholders(probe.body)
        templates.check_placeholders(needed | in_bodies, declared)
        if unset := needed & declared.optional:
            raise Mistake("url", f"{min(unset)} is optional in {declared.name}; require it")
        taken = declared.roles.keys() & set(self._stamp_fields)
        if self._body is None and not self._wrap and taken:
            raise Mistake(
                "reference_field",
                f"would overwrite the field {min(taken)} of {declared.name}; choose another",
            )
        if probe and probe.match:
            _check_match(probe.match, declared)

    def request(self, outbound: Outbound) -> Request:
        known = self._placeholder_values(outbound)
        if self._body is None:
            # A field that is named like a built-in placeholder keeps its own value.
            body = {
                field: value if field in BUILT_IN else known[field]
                for field, value in outbound.fields.items()
            }
        else:
            body = templates.fill_body(self._body, known)
        if self._wrap:
            body = templates.with_value_at(None, self._wrap, body)
        for path in self._stamp_fields:
            body = templates.with_value_at(body, path, outbound.reference)
        headers, content = self._encode(body)
        headers |= dict.fromkeys(self._stamp_headers, outbound.reference)
        url = templates.fill_url(self._account(outbound).url, known)
        return self._method, url, headers, content

    def classify(self, reply: Reply) -> Answer:
        return self.reader.answer([reply], reply.json(), lambda: self._wire.reason(reply))

    async def list(self) -> Sequence[Match] | Indeterminate:
        if (lookup := self._sweep) is None:
            return await super().list()

        async def everything() -> Sequence[Match]:
            matches = {}
            for pattern in self.declaration.accounts or [""]:
                async for item in self._scan(lookup, self._accounts[pattern], {}):
                    found = self._match(item, lookup, lookup.stamp_on(item))
                    matches[found.id] = found
            return [*map(self.without_secrets, matches.values())]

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
        misread, known = False, self._placeholder_values(outbound)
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
        known = self._placeholder_values(outbound) | {"destination_id": outbound.destination_id}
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

    def _placeholder_values(self, outbound: Outbound) -> dict[str, Any]:
        fields = templates.fields_of(outbound, decimals_as_text=self._decimals is Decimals.STRING)
        return fields | templates.built_in(outbound)

    def _match(self, item: Any, lookup: Lookup, reference: str | None) -> Match:
        found = templates.id_at(item, lookup.listing.id_field) if lookup.listing.id_field else None
        flaw = self.reader.flaw_of(item, lookup.listing.ignore, by_facts=lookup.facts)
        return Match(found, item, reference, flaw=flaw)


def _key_window(options: HttpOptions) -> Duration | None:
    idempotency = options["idempotency"]
    if options["key_window"] is None:
        return idempotency.window if idempotency else None
    if idempotency:
        raise Mistake("key_window", "idempotency.window already says this; remove it")
    raise Mistake("key_window", "use `idempotency`, which also names the header")


def _tells_scopes_apart(probe: Listing) -> bool:
    if "scope" in templates.placeholders([probe.url, probe.body]):
        return True
    return bool(templates.placeholders(probe.match) & BUILT_IN)


def _check_match(match: Mapping[str, Any], declared: EffectType) -> None:
    if left_out := {*declared.identity} - templates.placeholders(match):
        raise Mistake(
            "probe",
            "match",
            f"leaves out {{{min(left_out)}}}, so it would take another effect of "
            f"{declared.name} for this one; use every identity field",
        )
