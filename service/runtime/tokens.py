"""The two standing bearer tokens, and telling who holds any token."""

import hmac
import secrets
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from filelock import FileLock

from onceward.core.errors import ConfigError
from onceward.core.model.principals import ANYONE, Principal
from onceward.core.values import brief
from onceward.ledger import Ledger
from onceward.ledger import tokens as stored
from onceward.service.config.settings import variable

# A client may hold its body back for any time. After this many seconds its token is checked again.
SLOW_BODY = 1.0


@dataclass(frozen=True, repr=False)
class Tokens:
    caller: str
    operator: str

    @classmethod
    def load(cls, home: Path) -> Self:
        tokens = cls(
            variable("ONCEWARD_TOKEN") or _read_or_create(home / "token"),
            variable("ONCEWARD_OPERATOR_TOKEN") or _read_or_create(home / "operator-token"),
        )
        if tokens.caller == tokens.operator:
            raise ConfigError("ONCEWARD_TOKEN and ONCEWARD_OPERATOR_TOKEN must differ")
        return tokens

    async def bearer(self, ledger: Ledger, header: str) -> Principal | None:
        scheme, _, token = header.partition(" ")
        return await self.principal(ledger, token) if scheme.lower() == "bearer" else None

    async def principal(self, ledger: Ledger, token: str) -> Principal | None:
        """A named one is looked up each time, so that revoking it takes effect at once."""
        given = brief(token.strip(), 4096)
        for principal, known in ((ANYONE, self.operator), (Principal(), self.caller)):
            if given and hmac.compare_digest(given.encode(), known.encode()):
                return principal
        if not given.startswith("owt_"):
            return None
        return await ledger.read(stored.holding, ledger.database, given)


def _read_or_create(file: Path) -> str:
    file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with FileLock(file.with_name("tokens.lock")):
        file.touch(mode=0o600)
        if not file.read_text().strip():
            file.write_text(secrets.token_urlsafe(32) + "\n")
        return file.read_text().strip()
