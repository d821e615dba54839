"""A destination declared as an HTTP request, and optionally a list in which to look."""

import asyncio
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from enum import StrEnum
from typing import Any, Unpack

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
from onceward.core.declaration import Duration, Terms
from onceward.core.effects import Effect, type_of
from onceward.core.errors import ConfigError
from onceward.destinations import templates
from onceward.destinations.base import Destination, Outbound, sighting_of
from onceward.destinations.paging import Listing, scan
from onceward.destinations.templates import dig
from onceward.destinations.wire import HEADER_NAME, Reply, ScanFailed, Wire

_BUILT_IN = {"reference", "scope", "effect_id"}


class Encoding(StrEnum):
    JSON = "json"
    FORM = "form"


class Decimals(StrEnum):
    """How a decimal field is written in JSON. Either way, every digit is kept."""

    STRING = "string"
    NUMBER = "number"


@dataclass(frozen=True)
class Idempotency:
    """The destination honours a key in this header for this long."""

    window: Duration
    header: str = "Idempotency-Key"
    conflicts: Collection[int] = (409,)
    """Statuses for "key in use" or "key mismatch", which show that a request did arrive."""


class HttpDestination(Destination):
    """Sends an effect's fields in one HTTP request. The options are in docs/configuration.md."""

    def __init__(
        self,
        name: str,
        url: str,
        *,
        method: str = "POST",
        encoding: Encoding = Encoding.JSON,
        decimals: Decimals = Decimals.STRING,
        headers: Mapping[str, str] | None = None,
        secrets: Collection[str] = (),
        body: Mapping[str, Any] | None = None,
        wrap: str | None = None,
        reference_field: str | None = None,
        reference_header: str | None = None,
        id_field: str | None = "id",
        ok: Collection[int] = (200, 201, 204),
        rejected: Collection[int] = (),
        not_sent: Collection[int] = (),
        idempotency: Idempotency | None = None,
        probe: Listing | None = None,
        sweep: Listing | None = None,
        **terms: Unpack[Terms],
    ) -> None:
        if idempotency:
            terms["key_window"] = idempotency.window
        elif terms.get("key_window") is not None:
            raise ConfigError("key_window: use `idempotency`, which also names the header")
        super().__init__(name, probes=probe is not None, lists=sweep is not None, **terms)
        templates.check_url("url", url)
        self._url, self._method = url, method.strip().upper()
        self._encoding, self._decimals = Encoding(encoding), Decimals(decimals)
        self._body, self._wrap = body, wrap
        self._reference_field, self._id_field = reference_field, id_field
        key_header = idempotency.header if idempotency else None
        self._reference_headers = [name for name in (reference_header, key_header) if name]
        self._ok, self._rejected, self._not_sent = set(ok), set(rejected), set(not_sent)
        self._conflicts = set(idempotency.conflicts if idempotency else ())
        self._probe, self._sweep = probe, sweep
        self._wire = Wire(headers or {}, secrets)
        self._check_settings()

    def _check_settings(self) -> None:
        if self._method not in ("POST", "PUT", "PATCH", "DELETE"):
            raise ConfigError("method: must be POST, PUT, PATCH or DELETE")
        if not self._ok or not all(200 <= status <= 599 for status in self._ok):
            raise ConfigError("ok: list at least one status, each from 200 to 599")
        for header in self._reference_headers:
            if not HEADER_NAME.fullmatch(header):
                raise ConfigError(f"{header!r} can't name a header; use letters, digits and -")
        for setting, statuses in (("rejected", self._rejected), ("not_sent", self._not_sent)):
            if not all(300 <= status <= 599 for status in statuses):
                raise ConfigError(f"{setting}: list only statuses from 300 to 599")
        if both := self._rejected & self._not_sent | self._ok & (self._rejected | self._not_sent):
            raise ConfigError(f"rejected: status {min(both)} is given two meanings; keep one")
        templated = "reference" in templates.placeholders([self._url, self._body])
        stamped = self._reference_field or self._reference_headers or templated
        for listing in filter(None, (self._probe, self._sweep)):
            if not stamped or not (listing.reference_field or self._reference_field):
                raise ConfigError(
                    "reference_field: a probe can find only a reference that was sent; "
                    "name the field that carries it"
                )
        if self._sweep and templates.placeholders(self._sweep.url):
            raise ConfigError("sweep.url: lists every object, so it takes no {placeholder}")

    def check(self, model: type[Effect]) -> None:
        declared = type_of(model)
        addresses = [self._url, self._probe.url if self._probe else ""]
        used = templates.placeholders([*addresses, self._body])
        if unknown := used - declared.roles.keys() - _BUILT_IN:
            raise ConfigError(
                f"{{{min(unknown)}}} is not a field of {declared.name}; "
                f"use one of {', '.join([*declared.roles, *sorted(_BUILT_IN)])}"
            )
        if unset := templates.placeholders(addresses) & declared.optional:
            raise ConfigError(f"url: {min(unset)} is optional in {declared.name}; require it")
        if clash := used & _BUILT_IN & declared.roles.keys():
            raise ConfigError(f"{{{min(clash)}}} is both built in and a field; rename the field")
        if self._body is None and not self._wrap and self._reference_field in declared.roles:
            raise ConfigError(
                f"reference_field: would overwrite the field {self._reference_field} of "
                f"{declared.name}; choose another"
            )

    def request(self, outbound: Outbound) -> tuple[str, str, dict[str, str], bytes]:
        """The method, URL, headers and body. They depend on nothing but payload and reference."""
        fields = dict(outbound.fields)
        if self._decimals is Decimals.STRING:
            for field in outbound.decimals & fields.keys():
                if isinstance(fields[field], int | Decimal):
                    fields[field] = templates.as_text(fields[field])
        known = _known(outbound, fields)
        body = fields if self._body is None else templates.fill_body(self._body, known)
        if self._wrap:
            body = templates.planted(None, self._wrap, body)
        if self._reference_field:
            body = templates.planted(body, self._reference_field, outbound.reference)
        headers = dict.fromkeys(self._reference_headers, outbound.reference)
        if self._encoding is Encoding.FORM:
            kind, content = "application/x-www-form-urlencoded", templates.form_encode(body)
        else:
            kind, content = "application/json", values.dumps(body).encode()
        url = templates.fill_url(self._url, known)
        return self._method, url, {"Content-Type": kind, **headers}, content

    async def send(self, outbound: Outbound) -> Answer:
        try:
            request = self.request(outbound)
        except ValueError as error:
            return Rejected(f"the reference has no place in the body: {error}")
        reply = await self._wire.send(outbound, *request)
        return self.classify(reply) if isinstance(reply, Reply) else reply

    def classify(self, reply: Reply) -> Answer:
        """What a reply proves. Only a declared status proves anything."""
        if reply.status in self._ok:
            made = self._match(reply.json(), self._id_field)
            return Ok(made.id, made.result)
        reason = self._wire.reason(reply)
        if reply.status in self._conflicts:
            return Ambiguous(reason)
        if reply.status in self._rejected:
            return Rejected(reason)
        if reply.status in self._not_sent:
            return NotSent(reason, reply.retry_after)
        return Ambiguous(reason)

    async def probe(self, outbound: Outbound) -> Sighting:
        if self._probe is None:
            return await super().probe(outbound)
        url = templates.fill_url(self._probe.url, _known(outbound, outbound.fields))
        found = await self._read(self._probe, url, outbound.reference, outbound.remaining)
        return found if isinstance(found, Indeterminate) else sighting_of(found)

    async def list(self) -> Sequence[Match] | Indeterminate:
        if self._sweep is None:
            return await super().list()
        return await self._read(self._sweep, self._sweep.url, None, self.declaration.probe_timeout)

    async def close(self) -> None:
        await self._wire.close()

    async def _read(
        self, listing: Listing, url: str, wanted: str | None, allowed: float
    ) -> Sequence[Match] | Indeterminate:
        try:
            async with asyncio.timeout(allowed):
                return await self._matches(listing, url, wanted)
        except TimeoutError:
            return Indeterminate("the scan ran out of time")
        except ScanFailed as failure:
            return Indeterminate(str(failure))

    async def _matches(self, listing: Listing, url: str, wanted: str | None) -> Sequence[Match]:
        path = listing.reference_field or self._reference_field or ""
        # A page can repeat an item when the list shifts under the scan.
        matches: dict[str, Match] = {}
        misplaced = False
        async for item in scan(self._wire, listing, url):
            stamp = dig(item, path)
            if wanted is None or stamp == wanted:
                match = self._match(item, listing.id_field or self._id_field)
                reference = stamp if isinstance(stamp, str) else None
                result = match.result if wanted else None
                matches[match.id or values.dumps(item)] = Match(match.id, result, reference)
            else:
                # Another effect's reference may begin with ours, so a stamped item needs it whole.
                misplaced |= (wanted if stamp is None else f'"{wanted}"') in values.dumps(item)
        if misplaced and not matches:
            raise ScanFailed(f"an item holds the reference, but not at {path!r}")
        return [*matches.values()]

    def _match(self, made: Any, id_field: str | None) -> Match:
        found = dig(made, id_field) if id_field else None
        named = isinstance(found, str | int) and found != ""
        return Match(str(found) if named else None, self._wire.secrets.scrub_json(made))


def _known(outbound: Outbound, fields: Mapping[str, object]) -> dict[str, object]:
    subject = outbound.subject
    return {
        **fields,
        "reference": outbound.reference,
        "scope": subject.scope,
        "effect_id": subject.effect_id,
    }
