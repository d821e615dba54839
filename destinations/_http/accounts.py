"""Other credentials, or another address, for some scopes."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import takewhile

from onceward.core.options import Expanded, Table, optional, within
from onceward.destinations._http.auth import AnyAuth, credentials
from onceward.destinations._http.templates import HttpUrl
from onceward.destinations._http.wire import Wire
from onceward.destinations.secrets import Secrets

_ORIGIN = 3
"""How many parts of a URL, split at each slash, hold its scheme and host."""


class ScopeTable(Table):
    headers: dict[str, Expanded] = optional("Added to the destination's, or in their place.")
    auth: AnyAuth = optional("In place of the destination's.")
    url: HttpUrl = optional("In place of the destination's. The probe's and the sweep's follow it.")


@dataclass(frozen=True)
class Account:
    wire: Wire
    url: str
    common_url: str

    def follow(self, address: str) -> str:
        """Another of the destination's addresses, changed as this account changes the send's."""
        path, separator, query = address.partition("?")
        return self._moved(path) + separator + self._requeried(query)

    def _requeried(self, query: str) -> str:
        """A parameter that the send has too takes the value that this account gives it there."""
        common, own = (url.partition("?")[2].split("&") for url in (self.common_url, self.url))
        own_by_name = {pair.partition("=")[0]: pair for pair in own}
        return "&".join(
            own_by_name.get(pair.partition("=")[0], pair) if pair in common else pair
            for pair in query.split("&")
        )

    def _moved(self, path: str) -> str:
        """With this account's base: all up to the last segment that differs, or else the origin."""
        common, own = (url.partition("?")[0].split("/") for url in (self.common_url, self.url))
        from_the_end = zip(reversed(common[_ORIGIN:]), reversed(own[_ORIGIN:]), strict=False)
        alike = len([*takewhile(lambda pair: pair[0] == pair[1], from_the_end)])
        for old, new in (
            (common[: len(common) - alike], own[: len(own) - alike]),
            (common[:_ORIGIN], own[:_ORIGIN]),
        ):
            base = "/".join(old)
            if path == base or path.startswith(f"{base}/"):
                return "/".join(new) + path.removeprefix(base)
        return path


def accounts_of(
    url: str,
    headers: Mapping[str, str],
    auth: AnyAuth,
    scopes: Mapping[str, ScopeTable],
    secrets: Secrets,
    ca_file: str | None,
) -> dict[str, Account]:
    """By pattern. The destination's own, under "", serves only if there is no other."""
    common_auth = credentials(auth, ca_file)
    accounts = {"": Account(Wire(headers, secrets, common_auth, ca_file=ca_file), url, url)}
    for pattern, own in scopes.items():
        own_headers = own.headers or {}
        replaced = {name.lower() for name in own_headers}
        inherited = {name: value for name, value in headers.items() if name.lower() not in replaced}
        with within("scopes", pattern):
            own_auth = credentials(own.auth, ca_file)
            if own_auth is None and "authorization" not in replaced:
                own_auth = common_auth
            wire = Wire(inherited | own_headers, secrets, own_auth, ca_file=ca_file)
        accounts[pattern] = Account(wire, own.url or url, url)
    return accounts
