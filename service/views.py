"""The ledger's records as JSON, for the API and the command line."""

from datetime import UTC, datetime
from typing import Any

import msgspec

from onceward.core import timeline, values
from onceward.core.actions import Result, legal
from onceward.core.controls import Control
from onceward.core.events import Entry
from onceward.core.outcome import Outcome
from onceward.core.record import Finding, Record
from onceward.ledger.history import History
from onceward.ledger.search import Page


def moment(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="milliseconds")


def summary(record: Record) -> dict[str, Any]:
    subject = record.subject
    return {
        "effect_id": subject.effect_id,
        "type": subject.effect_type,
        "scope": subject.scope,
        "identity": subject.identity,
        "destination": record.destination,
        "reference": record.reference,
        "state": record.state,
        "hold": record.hold,
        "attention": record.attention,
        "classification": record.classification,
        "destination_id": record.proof.destination_id if record.proof else None,
        "version": record.version,
        "created_at": moment(record.created_at),
        "updated_at": moment(record.updated_at),
    }


def detail(history: History) -> dict[str, Any]:
    record = history.record

    def stored(digest: str | None) -> Any:
        return values.loads(history.payloads.get(digest or "", "null"))

    return {
        **summary(record),
        "fields": stored(record.binding.digest if record.binding else None),
        "result": stored(record.proof.result if record.proof else None),
        "erased": record.erased,
        "actions": legal(record),
        "findings": [_finding(finding) for finding in record.findings],
        "events": [event(entry) for entry in history.entries],
    }


def event(entry: Entry) -> dict[str, Any]:
    return {
        "version": entry.version,
        "at": moment(entry.at),
        "state": entry.state,
        "title": timeline.describe(entry).title,
        **msgspec.to_builtins(entry.event),
    }


def _finding(finding: Finding) -> dict[str, Any]:
    return {
        "number": finding.number,
        "kind": finding.kind,
        "at": moment(finding.at),
        "detail": finding.detail,
        "open": finding.open,
        "resolution": msgspec.to_builtins(finding.resolution),
    }


def outcome(told: Outcome) -> dict[str, Any]:
    receipt = told.receipt
    return {
        "effect_id": told.effect_id,
        "outcome": told.kind,
        "state": told.state,
        "message": told.message,
        "result": receipt.result if receipt else None,
        "destination_id": receipt.destination_id if receipt else None,
        "reference": receipt.reference if receipt else None,
        "differing": told.differing,
        "hold": told.hold,
    }


def control(order: Control) -> dict[str, Any]:
    return {
        "order": order.order,
        "target": order.target,
        "name": order.name,
        "by": order.signature.by,
        "reason": order.signature.reason,
        "at": moment(order.at),
    }


def page(found: Page) -> dict[str, Any]:
    return {"effects": [summary(record) for record in found.records], "next": found.cursor}


def acted(result: Result, record: Record) -> dict[str, Any]:
    return {"result": result, "message": result.message, **summary(record)}
