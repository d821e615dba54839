"""Who asks for an effect, and on what authority. None of this enters an identity."""

from dataclasses import dataclass
from datetime import datetime

from msgspec import Struct

from onceward.core.errors import InvalidEffect, TooLarge
from onceward.core.identity import clean_name
from onceward.core.values import check_text

MAX_NOTE = 4000


@dataclass(frozen=True)
class Authority:
    """The grant under which a request is made. An operator can revoke it by name."""

    name: str
    expires_at: datetime


class Caller(Struct, frozen=True, omit_defaults=True):
    request_id: str
    """The same on each retry of one request, which is how `committed` differs from `duplicate`."""
    authority: Authority | None = None
    branch: str | None = None
    rationale: str | None = None
    call_id: str | None = None
    workflow_id: str | None = None

    def covers(self, other: "Caller") -> bool:
        """Whether the gate passes this caller whenever it would pass the other."""
        if self.branch not in (None, other.branch):
            return False
        return self.authority is None or (
            other.authority is not None
            and self.authority.name == other.authority.name
            and self.authority.expires_at >= other.authority.expires_at
        )


class Signature(Struct, frozen=True):
    """The name and the reason behind an operator's action."""

    by: str
    reason: str


def caller_of(
    request_id: str,
    *,
    authority: Authority | None = None,
    branch: str | None = None,
    rationale: str | None = None,
    call_id: str | None = None,
    workflow_id: str | None = None,
) -> Caller:
    if authority is not None:
        expiry = authority.expires_at
        if not isinstance(expiry, datetime) or expiry.utcoffset() is None:
            raise InvalidEffect("authority.expires_at", "must be a time with a time zone")
        authority = Authority(clean_name("authority.name", authority.name), expiry)
    return Caller(
        clean_name("request_id", request_id),
        authority,
        None if branch is None else clean_branch(branch),
        _note("rationale", rationale) if rationale else None,
        clean_name("call_id", call_id) if call_id else None,
        workflow_id,
    )


def sign(by: str, reason: str) -> Signature:
    if not reason.strip():
        raise InvalidEffect("reason", "must not be empty")
    return Signature(clean_name("by", by), _note("reason", reason.strip()))


def clean_branch(branch: str) -> str:
    parts = [part.strip() for part in clean_name("branch", branch).split("/")]
    return clean_name("branch", "/".join(filter(None, parts)))


def lineage(branch: str) -> list[str]:
    """A branch's ancestors, and the branch itself."""
    parts = branch.split("/")
    return ["/".join(parts[: depth + 1]) for depth in range(len(parts))]


def _note(field: str, text: str) -> str:
    if len(text) > MAX_NOTE:
        raise TooLarge(field, f"is longer than {MAX_NOTE} characters")
    return check_text(field, text)
