"""Signed session cookies. They need no store, so any process that has the token can check one."""

import base64
import hmac
import secrets
import time
from dataclasses import dataclass

LIFETIME = 12 * 3600


@dataclass(frozen=True, repr=False)
class Session:
    name: str
    csrf: str


class Sessions:
    def __init__(self, operator_token: str) -> None:
        self._key = hmac.digest(operator_token.encode(), b"console sessions", "sha256")

    def issue(self, name: str) -> str:
        spelt = base64.b16encode(name.encode()).decode()
        claim = f"{int(time.time()) + LIFETIME}.{secrets.token_hex(16)}.{spelt}"
        return f"{claim}.{self._sign('session', claim)}"

    def read(self, cookie: str) -> Session | None:
        claim, _, signature = cookie.rpartition(".")
        if not same(signature, self._sign("session", claim)):
            return None
        expiry, _, spelt = claim.split(".")
        if int(expiry) < time.time():
            return None
        return Session(base64.b16decode(spelt).decode(), self._sign("csrf", claim))

    def _sign(self, purpose: str, claim: str) -> str:
        return hmac.digest(self._key, f"{purpose}:{claim}".encode(errors="replace"), "sha256").hex()


def same(given: str, known: str) -> bool:
    return hmac.compare_digest(given.encode(errors="replace"), known.encode())
