"""One decision about many effects."""

import os
import shlex
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

from onceward.cli import lazy
from onceward.cli.common import and_more, app, progress_bar, show, spread
from onceward.cli.operator import Detached, DryRunOptions, Filters, operate
from onceward.core import values
from onceward.core.errors import ActionRefused, InvalidEffect, LedgerUnavailable
from onceward.core.model.callers import Signature
from onceward.core.protocol.operator_actions import Verb

SHOWN = 10
# These stop a send or only ask, so the more that they reach, the better.
_TAKE_ALL_MATCHES = (Verb.CANCEL, Verb.PROBE)


@app.command()
@spread
def bulk(
    verb: Annotated[
        Verb, typer.Argument(metavar="VERB", help="Any action but reverse and compensate.")
    ],
    filters: Filters,
    options: DryRunOptions,
    save: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write a dry run's effects, for --only.")
    ] = None,
    only: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Only the effects and versions of an export or --save."),
    ] = None,
    rate: Annotated[float, typer.Option(min=0.001, help="At most so many a second.")] = 20,
    detached: Detached = False,
) -> None:
    """Apply one action to every matching effect. A dry run unless you add --execute."""
    by = options.signature
    if by and save:
        raise InvalidEffect("save", "is for a dry run; leave out --execute")
    for field, value in vars(filters).items():
        if isinstance(value, str) and not value.strip():  # An unset shell variable, most likely.
            name = {"text": "ID", "effect_type": "type"}.get(field, field)
            raise InvalidEffect(name, "is empty, which would match every effect")
    listed = lazy.selection.read(only) if only else None
    command = _Command(verb, filters, detached, only, listed, options.json)
    if by is None:
        operate(options.ledger, lambda operator: command.dry_run(operator, save))
    elif not operate(options.ledger, lambda operator: command.execute(operator, by, rate)):
        raise typer.Exit(1)


@dataclass(frozen=True)
class _Command:
    verb: Verb
    filters: Filters
    detached: bool
    file: Path | None
    listed: dict[str, int] | None
    """The file's effects and versions."""
    json: bool

    async def dry_run(self, operator: "lazy.Operator", save: Path | None) -> None:
        plan = await self._plan(operator, self.listed)
        # No earlier dry run counts now. After a file, only the file does: rows may be deleted.
        last = await self._last_plan(operator, None)
        last.forget()
        (await self._last_plan(operator, self.listed)).forget()
        kept = False
        if save:
            lazy.selection.save(save, plan.records)
        elif not self.file and self.verb not in _TAKE_ALL_MATCHES:
            with suppress(LedgerUnavailable):  # It may be open only for reading.
                kept = last.remember((await lazy.bulk.save(operator, plan)).row.id)
        document = await self._document(operator, plan, with_left_alone=self.file is not None)
        # A filter may have narrowed the file, which then holds more than was shown.
        file = save or (self.file if self.filters == Filters() else None)
        show(
            self.json,
            {"executed": False, **document},
            *_describe_plan(plan, document.get("fields", {})),
            *_describe_left_alone(plan),
            *_describe_next_step(plan, kept, file),
            *await _describe_gone(operator, plan),
        )

    async def execute(self, operator: "lazy.Operator", by: Signature, rate: float) -> bool:
        """Whether everything that was shown has been done."""
        last, shown = await self._last_plan(operator, self.listed), self.listed
        stored = await lazy.bulk.load(operator, id_) if (id_ := last.plan_id()) else None
        if stored and stored.row.run_id:  # This command was interrupted.
            plan = await lazy.bulk.remainder(operator, stored)
            held_to_shown = True
        else:
            shown = await lazy.bulk.versions(operator, stored) if stored else shown
            held_to_shown = shown is not None
            if self.verb.sends and not held_to_shown:
                raise ActionRefused(
                    f"`bulk {self.verb}` sends only what a dry run or a file has shown. Run this "
                    "command without --execute first, or add --only FILE. Nothing was done."
                )
            plan = await self._plan(operator, shown)
            stored = await lazy.bulk.save(operator, plan)
        document = await self._document(operator, plan, with_left_alone=held_to_shown)
        run = await lazy.bulk.Run(operator, stored, by, rate).start()
        if self.verb not in _TAKE_ALL_MATCHES:
            last.remember(stored.row.id)
        with progress_bar(self.verb, stored.progress.remaining) as advance:
            progress = await run.finish(advance)
        last.forget()

        document |= {"total": progress.total, "done": progress.done, "refused": progress.refused}
        counts = f"{progress.done:,} done, {progress.refused:,} refused, of {progress.total:,}"
        lines = [f"{self.verb}: {counts}."]
        if waiting := progress.need_results:
            document["need_results"] = waiting
            lines.append(f"{waiting:,} still need a result: see `list --attention result`.")
        lines += [*_describe_left_alone(plan), *await _describe_gone(operator, plan)]
        show(self.json, {"executed": True, **document}, *lines)
        return not (progress.refused or plan.changed or plan.gone)

    async def _plan(
        self, operator: "lazy.Operator", only: dict[str, int] | None
    ) -> "lazy.bulk.Plan":
        return await lazy.bulk.plan(operator, self.filters.wanted, self.verb, only, self.detached)

    async def _last_plan(
        self, operator: "lazy.Operator", listed: dict[str, int] | None
    ) -> "lazy.LastPlan":
        home = lazy.Settings.from_environment().home
        ledger_id = await operator.ledger.read(lazy.facts.ledger_id)
        command = (self.verb, self.filters, self.detached, listed)
        return lazy.LastPlan(home, ledger_id, os.getuid(), *command)

    async def _document(
        self, operator: "lazy.Operator", plan: "lazy.bulk.Plan", *, with_left_alone: bool
    ) -> dict[str, Any]:
        ids = [record.effect_id for record in plan.records]
        document: dict[str, Any] = {"verb": self.verb, "matched": plan.matched, "effects": ids}
        if with_left_alone:
            document |= {"changed": plan.changed, "unlisted": plan.unlisted}
        if plan.gone:
            document["gone"] = len(plan.gone)
        if self.verb is Verb.APPROVE:  # All that it would approve must be shown.
            document["fields"] = await operator.fields(plan.records, required=True)
        return document


def _describe_plan(plan: "lazy.bulk.Plan", fields: dict[str, Any]) -> Iterator[str]:
    count = len(plan.records)
    yield f"{plan.matched:,} match, and {plan.verb} is possible for {count:,}."
    shown = plan.records if plan.verb.sends else plan.records[:SHOWN]
    for record in shown:
        subject = record.subject
        identity = ", ".join(subject.identity.values())
        yield f"  {record.effect_id[:12]}  {subject.effect_type}  {identity}"
        if record.resembles:
            yield f"    in {subject.scope}, like {record.resembles}"
        if its_fields := fields.get(record.effect_id):
            yield f"    in {subject.scope}: {values.dumps(its_fields)}"
    yield from and_more([], count - len(shown))


def _describe_left_alone(plan: "lazy.bulk.Plan") -> Iterator[str]:
    if plan.changed or plan.unlisted:
        yield (
            f"Left alone: {plan.changed:,} changed since the dry run or the file, "
            f"and {plan.unlisted:,} not in it."
        )


def _describe_next_step(plan: "lazy.bulk.Plan", kept: bool, file: Path | None) -> Iterator[str]:
    if not plan.records:
        return
    yield f"For each: {plan.verb.meaning}"
    if kept:
        yield "Nothing was changed. To do it to exactly these, add --execute --reason TEXT."
        yield "To leave some out, add --save FILE instead."
        return
    first = "" if file else "add --save FILE, check that file, and then "
    yield f"Nothing was changed. To do it to exactly these, {first}run:"
    only = f"--only {shlex.quote(str(file or 'FILE'))}"
    detached = " --detached" if plan.detached else ""
    yield f"  onceward bulk {plan.verb} {only} --execute --reason TEXT{detached}"


async def _describe_gone(operator: "lazy.Operator", plan: "lazy.bulk.Plan") -> list[str]:
    if not plan.gone:
        return []
    heading = (
        f"Left alone: {len(plan.gone):,} whose workflows have gone on without them, and may "
        "have made up for them. To send them all the same, add --detached."
    )
    return [heading, *(f"  {line}" for line in await lazy.bulk.why_gone(operator, plan))]
