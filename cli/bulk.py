"""One decision about many effects."""

import os
import shlex
from contextlib import aclosing
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from onceward.cli import lazy
from onceward.cli.common import app, out, plain, print_json, progress_bar, spread
from onceward.cli.operating import Detached, DryRun, Filters, operate
from onceward.core import values
from onceward.core.errors import ActionRefused, InvalidEffect
from onceward.core.protocol.actions import Verb

SHOWN = 10
# These stop a send or only ask, so the more that they reach, the better.
_UNHELD = (Verb.CANCEL, Verb.PROBE)


@app.command()
@spread
def bulk(
    verb: Annotated[
        Verb, typer.Argument(metavar="VERB", help="Any action but reverse and compensate.")
    ],
    filters: Filters,
    options: DryRun,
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
    execute, signature = options.execute, options.signature
    if execute and save:
        raise InvalidEffect("save", "is for a dry run; leave out --execute")
    for field, value in vars(filters).items():
        if isinstance(value, str) and not value.strip():  # An unset shell variable, most likely.
            name = {"text": "ID", "effect_type": "type"}.get(field, field)
            raise InvalidEffect(name, "is empty, which would match every effect")
    listed = lazy.selection.read(only) if only else None
    home = lazy.Settings.from_environment().home
    gone: list[str] = []
    kept = False

    async def work(
        operator: "lazy.Operator",
    ) -> tuple["lazy.bulk.Plan", "lazy.bulk.Progress | None"]:
        nonlocal listed, kept
        ledger_id = await operator.ledger.read(lazy.facts.ledger_id)
        rehearsal = lazy.rehearsals.Rehearsal(home, ledger_id, os.getuid(), verb, filters, detached)
        if execute and listed is None and verb not in _UNHELD:
            listed = rehearsal.shown()
        if execute and listed is None and verb.sends:
            raise ActionRefused(
                f"`bulk {verb}` sends only what a dry run or a file has shown. Run this command "
                "without --execute first, or add --only FILE. Nothing was done."
            )
        planned = await lazy.bulk.plan(operator, filters.wanted, verb, listed, detached)
        gone.extend(await lazy.bulk.why_gone(operator, planned))
        if signature is None:
            if save or only:  # The file decides from here on, and rows may be deleted from it.
                rehearsal.forget()
            elif verb not in _UNHELD:
                kept = rehearsal.keep([*planned.records, *planned.gone])
            return planned, None
        with progress_bar(verb, len(planned.records)) as advance:
            async with aclosing(lazy.bulk.drain(operator, planned, signature, rate)) as steps:
                last = await anext(steps)
                async for step in steps:
                    last = step
                    advance()
        rehearsal.forget()
        return planned, last

    planned, ended = operate(options.ledger, work)
    if save:
        lazy.selection.save(save, planned.records)
    if options.json:
        ids = [record.effect_id for record in planned.records]
        document = {"verb": verb, "executed": execute, "matched": planned.matched, "effects": ids}
        left_alone = {"changed": planned.changed, "unlisted": planned.unlisted}
        left_alone = {} if listed is None else left_alone
        left_alone |= {"gone": len(planned.gone)} if planned.gone else {}
        approving = {"fields": planned.fields} if verb is Verb.APPROVE else {}
        print_json(document | left_alone | approving | (_counts(ended) if ended else {}))
    elif ended:
        out.print(f"{verb}: {ended.done:,} done, {ended.refused:,} refused, of {ended.total:,}.")
        if ended.need_results:
            out.print(f"{ended.need_results:,} still need a result: see `list --attention result`.")
        _print_left_alone(planned)
    else:
        # A filter may have narrowed the file, which then holds more than was shown.
        _print_plan(planned, save or (only if filters == Filters() else None), kept)
    if gone and not options.json:
        out.print(
            f"Left alone: {len(planned.gone):,} whose workflows have gone on without them, and may "
            "have made up for them. To send them all the same, add --detached."
        )
        for line in gone:
            out.print(plain(f"  {line}"), soft_wrap=True)
    raise typer.Exit(1 if ended and (ended.refused or planned.changed or planned.gone) else 0)


def _counts(ended: "lazy.bulk.Progress") -> dict[str, int]:
    return {name: count for name, count in asdict(ended).items() if count or name != "need_results"}


def _print_left_alone(plan: "lazy.bulk.Plan") -> None:
    if plan.changed or plan.unlisted:
        out.print(
            f"Left alone: {plan.changed:,} changed since the dry run or the file, "
            f"and {plan.unlisted:,} not in it."
        )


def _print_plan(plan: "lazy.bulk.Plan", file: Path | None, kept: bool) -> None:
    count = len(plan.records)
    out.print(f"{plan.matched:,} match, and {plan.verb} is possible for {count:,}.")
    shown = count if plan.verb.sends else SHOWN
    for record in plan.records[:shown]:
        subject = record.subject
        identity = ", ".join(subject.identity.values())
        out.print(plain(f"  {record.effect_id[:12]}  {subject.effect_type}  {identity}"))
        if record.resembles:
            out.print(plain(f"    in {subject.scope}, like {record.resembles}"), soft_wrap=True)
        if fields := plan.fields.get(record.effect_id):
            out.print(plain(f"    in {subject.scope}: {values.dumps(fields)}"), soft_wrap=True)
    if count > shown:
        out.print(f"  and {count - shown:,} more", style="dim")
    _print_left_alone(plan)
    if count:
        out.print(f"For each: {plan.verb.meaning}")
        if kept:
            out.print(
                "Nothing was changed. To do it to exactly these, add --execute --reason TEXT."
            )
            out.print("To leave some out, add --save FILE instead.")
            return
        first = "" if file else "add --save FILE, check that file, and then "
        out.print(f"Nothing was changed. To do it to exactly these, {first}run:")
        held = f"--only {shlex.quote(str(file or 'FILE'))} --execute --reason TEXT"
        held += " --detached" * plan.detached
        out.print(plain(f"  onceward bulk {plan.verb} {held}"), soft_wrap=True)
