"""Seeing a file's rows through, and the report of what became of each."""

import math
import time
import uuid
from collections.abc import Callable
from itertools import takewhile
from pathlib import Path
from typing import Any

from onceward import ConfigError, LedgerUnavailable, OutcomeKind
from onceward.core.model.callers import Caller
from onceward.core.model.controls import Target
from onceward.core.model.lookalikes import mistyped
from onceward.core.model.outcomes import Outcome, flat, unreachable
from onceward.core.protocol.admit import differing
from onceward.ledger import Ledger, search, targets
from onceward.operations import runner
from onceward.operations.export import csv_text
from onceward.operations.files.effects import EffectRow
from onceward.worker.intake import Intake

SAMPLE = 100
COLUMNS = ("outcome", "destination_id", "reference", "effect_id", "message")
_INTERRUPTED = "Interrupted, so this may have happened. Submit the file again to find out."
_NOT_SUBMITTED = "This run did not reach the row. Submit the file again."


class Submission:
    def __init__(self, rows: list[EffectRow]) -> None:
        self.rows = rows
        self._outcomes: dict[int, Outcome] = {}

    async def run(self, intake: Intake, wait: float, advance: Callable[[], None]) -> None:
        await intake.engine.vet(self.rows[0].intent.subject)
        # Shared by the rows, so that those held for approval cost one wait between them.
        give_up_at = time.monotonic() + wait
        ledger_up = True

        async def submit(row: EffectRow) -> None:
            nonlocal give_up_at, ledger_up
            effect_id = row.intent.subject.effect_id
            self._outcomes[row.line] = Outcome(effect_id, OutcomeKind.UNKNOWN, None, _INTERRUPTED)
            try:
                time_left = max(0, give_up_at - time.monotonic())
                outcome = await intake.submit(row.intent, Caller(uuid.uuid4().hex), time_left)
            except LedgerUnavailable:
                outcome, ledger_up = unreachable(effect_id), False
            self._outcomes[row.line] = outcome
            if outcome.kind.final:
                give_up_at = time.monotonic() + wait

        await runner.run(takewhile(lambda _: ledger_up, self.rows), submit, advance=advance)

    def results(self) -> list[dict[str, Any]]:
        results = []
        for row in self.rows:
            subject = row.intent.subject
            if outcome := self._outcomes.get(row.line):
                view = flat(outcome)
            else:
                view = {"outcome": "not_submitted", "message": _NOT_SUBMITTED}
            known = {"line": row.line, "identity": subject.identity, "effect_id": subject.effect_id}
            results.append(known | view)
        return results

    def not_done(self) -> list[dict[str, Any]]:
        done = (OutcomeKind.COMMITTED, OutcomeKind.DUPLICATE)
        return [each for each in self.results() if each["outcome"] not in done]

    def write(self, path: Path) -> None:
        identity = list(self.rows[0].intent.subject.identity)
        table = [["line", *identity, *COLUMNS]] + [
            [each["line"], *map(each["identity"].get, identity), *map(each.get, COLUMNS)]
            for each in self.results()
        ]
        # With a byte-order mark, or Excel would read it in the system's code page.
        path.write_text(csv_text(table), encoding="utf-8-sig", newline="")


async def check_scope(ledger: Ledger, rows: list[EffectRow]) -> None:
    """Under a misspelt scope, a file that has been paid would be paid again."""
    scope = rows[0].intent.subject.scope
    if await ledger.read(targets.known, Target.SCOPE, scope):
        return
    for row in rows[:: math.ceil(len(rows) / SAMPLE)]:
        subject = row.intent.subject
        rarest = max(subject.identity.values(), key=len)
        page = await ledger.read(
            search.find, search.Filter(rarest, effect_type=subject.effect_type)
        )
        for record in page.records:
            same = record.binding and record.subject.identity == subject.identity
            if not (same and mistyped(scope, record.subject.scope)):
                continue
            if not differing(record, row.intent, await ledger.salt(subject.effect_type)):
                raise ConfigError(
                    f"--scope: the ledger has never heard of {scope}, and has line {row.line} in "
                    f"{record.subject.scope}. Nothing was sent. If it is right, add --unseen."
                )


def check_report(path: Path, source: Path) -> None:
    """Find out before anything is sent that the report can be written, and destroys nothing."""
    if path.exists() and path.samefile(source):
        raise ConfigError(f"--out: {path} is the input; name another file")
    try:
        if path.is_file():
            with path.open("rb") as file:
                heading = file.readline(10_000)
            if heading and not all(name.encode() in heading for name in COLUMNS):
                raise ConfigError(f"--out: {path} exists and is not an earlier report")
        path.open("a").close()
    except OSError as error:
        raise ConfigError(f"--out: {path} can't be written: {error.strerror}") from None
