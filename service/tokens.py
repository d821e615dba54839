"""The two bearer tokens."""

import hmac
import secrets
from dataclasses import dataclass
from enum import Enum
from pathlib import Path
from typing import Self

from filelock import FileLock

from onceward.core.errors import ConfigError
from onceward.service.settings import variable


class Access(Enum):
    CALLER = "caller"
    OPERATOR = "operator"


@dataclass(frozen=True, repr=False)
class Tokens:
    caller: str
    operator: str

    @classmethod
    def load(cls, home: Path) -> Self:
        tokens = cls(
            variable("ONCEWARD_TOKEN") or _kept(home / "token"),
            variable("ONCEWARD_OPERATOR_TOKEN") or _kept(home / "operator-token"),
        )
        if tokens.caller == tokens.operator:
            raise ConfigError("ONCEWARD_TOKEN and ONCEWARD_OPERATOR_TOKEN must differ")
        return tokens

    def access(self, token: str) -> Access | None:
        given = token.strip().encode(errors="replace")
        for access, known in ((Access.OPERATOR, self.operator), (Access.CALLER, self.caller)):
            if given and hmac.compare_digest(given, known.encode()):
                return access
        return None


def _kept(file: Path) -> str:
    file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with FileLock(file.with_name("tokens.lock")):
        file.touch(mode=0o600)
        if not file.read_text().strip():
            file.write_text(secrets.token_urlsafe(32) + "\n")
        return file.read_text().strip()
