"""Who asks for an effect, and on what authority. None of this enters an identity."""

from dataclasses import dataclass
from datetime import datetime
from typing import TypedDict

from onceward.core.errors import InvalidEffect, TooLarge
from onceward.core.model.identity import clean_name
from onceward.core.model.stored import Frozen
from onceward.core.values import check_text

MAX_NOTE = 4000


@dataclass(frozen=True)
class Authority:
    """The grant under which a request is made. An operator can revoke it by name."""

    name: str
    expires_at: datetime


class Undoing(Frozen, frozen=True):
    """The object that an effect reverses, as its receipt named it."""

    effect_id: str
    reference: str
    destination_id: str | None = None


class Caller(Frozen, frozen=True):
    request_id: str
    """The same on each retry of one request, which is how `committed` differs from `duplicate`."""
    authority: Authority | None = None
    branch: str | None = None
    rationale: str | None = None
    call_id: str | None = None
    workflow_id: str | None = None
    activity: str | None = None
    """Set for an activity of the user's own, whose retry policy paces its attempts."""
    reverses: Undoing | None = None
    token: str | None = None
    """The name of the token that asked."""

    @property
    def run_id(self) -> str | None:
        """Known only for a guarded activity, whose request id begins with it."""
        return self.request_id.partition(".")[0] if self.activity and self.workflow_id else None

    def succeeds(self, other: "Caller") -> bool:
        """Whether the other is this very request, or came from an earlier run of its workflow."""
        runs = {each.request_id.partition(".")[0] for each in (self, other)}
        restarted = (
            self.activity and self.workflow_id == (other.workflow_id or "") and len(runs) > 1
        )
        return self.request_id == other.request_id or bool(restarted)

    def covers(self, other: "Caller") -> bool:
        """Whether the gate passes this caller whenever it would pass the other."""
        if self.branch not in (None, other.branch):
            return False
        return self.authority is None or (
            other.authority is not None
            and self.authority.name == other.authority.name
            and self.authority.expires_at >= other.authority.expires_at
        )


class Signature(Frozen, frozen=True):
    """The name and the reason behind an operator's action."""

    by: str
    reason: str
    token: bool = False
    """`by` is the name of a token, and not just what somebody typed."""

    def asking(self, request_id: str) -> Caller:
        return Caller(request_id, rationale=self.reason, token=self.by if self.token else None)


class CallerOptions(TypedDict, total=False):
    authority: Authority | None
    branch: str | None
    """A path such as "plan-7/option-b". Cancelling it, or an ancestor, denies the request."""
    rationale: str | None
    """Why the caller wants this. Kept as evidence."""
    call_id: str | None
    """A model's tool-call id. Kept as evidence, and never part of the identity."""


def caller_of(request_id: str, said: CallerOptions, workflow_id: str | None = None) -> Caller:
    if (authority := said.get("authority")) is not None:
        expiry = authority.expires_at
        if not isinstance(expiry, datetime) or expiry.utcoffset() is None:
            raise InvalidEffect("authority.expires_at", "must be a time with a time zone")
        authority = Authority(clean_name("authority.name", authority.name), expiry)
    return Caller(
        clean_name("request_id", request_id),
        authority,
        None if (branch := said.get("branch")) is None else clean_branch(branch),
        _note("rationale", why) if (why := said.get("rationale")) else None,
        clean_name("call_id", call) if (call := said.get("call_id")) else None,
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
