"""The ledger's records as JSON, for the API and the command line."""

from datetime import UTC, datetime
from typing import Any

import msgspec

from onceward.core import values
from onceward.core.model import timeline
from onceward.core.model.controls import Control
from onceward.core.model.events import Decided, Entry
from onceward.core.model.origins import Origin, origin_of
from onceward.core.model.principals import Principal
from onceward.core.model.record import Record
from onceward.core.protocol.operator_actions import Acted, legal
from onceward.ledger.history import History
from onceward.ledger.search import Page


def moment(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="milliseconds")


def summary(record: Record, origin: Origin | None = None) -> dict[str, Any]:
    subject, origin = record.subject, origin or origin_of(record)
    return {
        "effect_id": subject.effect_id,
        "type": subject.effect_type,
        "scope": subject.scope,
        "identity": subject.identity,
        "destination": record.destination,
        "reference": record.stamp(),
        "state": record.state,
        "hold": record.hold,
        "progress": record.progress,
        "attention": record.attention,
        "owner": record.owner and record.owner.__struct_config__.tag,
        "classification": record.classification,
        "destination_id": record.proof.destination_id if record.proof else None,
        "workflow_id": origin.workflow_id,
        "run_id": origin.run_id,
        "version": record.version,
        "created_at": moment(record.created_at),
        "updated_at": moment(record.updated_at),
    }


def detail(history: History) -> dict[str, Any]:
    record = history.record

    def stored(digest: str | None) -> Any:
        return values.loads(history.payloads.get(digest or "", "null"))

    return {
        **summary(record, origin_of(record, history.entries)),
        "fields": stored(record.binding.digest if record.binding else None),
        "result": stored(record.result),
        "encoded": bool(history.encoded),
        "erased": record.erased,
        "pruned": record.pruned,
        "actions": legal(record),
        "findings": [
            {"resolution": None, **msgspec.to_builtins(it), "at": moment(it.at), "open": it.open}
            for it in record.findings
        ],
        "events": [event(entry) for entry in history.entries],
    }


def why_not_shown(history: History) -> str:
    """Of its fields."""
    if history.encoded:
        return "encoded; only a --codec-endpoint that can decode them shows them"
    return "pruned" if history.record.pruned else "erased"


def event(entry: Entry) -> dict[str, Any]:
    shown = entry.event
    if isinstance(shown, Decided):
        shown = msgspec.structs.replace(shown, noted=shown.checks)
    return {
        "version": entry.version,
        "at": moment(entry.at),
        "state": entry.state,
        "title": timeline.describe(entry).title,
        **msgspec.to_builtins(shown),
    }


def control(control: Control | None) -> dict[str, Any]:
    if control is None:
        return {"message": "Lifted."}
    return {
        "order": control.kind,
        "target": control.target,
        "name": control.name,
        "by": control.signature.by,
        "reason": control.signature.reason,
        "at": moment(control.at),
    }


def page(found: Page) -> dict[str, Any]:
    effects = [summary(it, found.origins.get(it.effect_id)) for it in found.records]
    return {"effects": effects, "next": found.cursor, "near": found.near}


def acted(done: Acted) -> dict[str, Any]:
    return {"result": done.result, "message": done.result.message, **summary(done.record)}


def token(principal: Principal) -> dict[str, Any]:
    expiry = principal.expires_at and moment(principal.expires_at)
    return {
        **msgspec.structs.asdict(principal),
        "made_at": moment(principal.made_at),
        "expires_at": expiry,
    }
