"""Finding the activities that need a guard."""

import keyword
import re
from collections.abc import Iterator
from datetime import UTC, datetime
from functools import cache
from typing import Annotated, Any

import typer
from rich.table import Table

from onceward.cli import lazy
from onceward.cli.common import Json, and_more, app, err, plain, progress_bar, run, show, table
from onceward.cli.since import start_of
from onceward.core.errors import ConfigError, OncewardError

_SHOWN = 5
_LIMITS = (
    "What histories can't show:",
    "  Whether an attempt did act, or whether a repeat does harm. Check at the destination.",
    "  Earlier attempts: only the last failure is kept, and for a local activity seldom that.",
    "  That an activity has `once`, unless it had to wait. Its retries are safe all the same.",
    "  What an error of your own means, or a retry that a client library made by itself.",
    "  Repeats by a second workflow or a reset, and workflows past the namespace's retention.",
)


@app.command()
def scan(
    since: Annotated[
        str, typer.Option(metavar="TIME", help="Such as 12h, 2w, 2026-03-01 (UTC) or all.")
    ] = "30d",
    query: Annotated[
        str, typer.Option(metavar="VISIBILITY", help="Only workflows that match this list filter.")
    ] = "",
    json: Json = False,
) -> None:
    """Find activities that may have run twice, from Temporal's histories. Changes nothing."""
    start = start_of(since, datetime.now(UTC))
    if query != query.encode(errors="replace").decode():
        raise ConfigError("--query: is not UTF-8")
    options = lazy.cluster.existing(lazy.Settings.from_environment().home)
    if options is None:
        raise ConfigError("set TEMPORAL_ADDRESS to the Temporal to scan, such as localhost:7233")
    counts, total = lazy.Counts(), None

    @cache
    def say_once() -> None:
        err.print("Temporal is limiting the rate of requests, so the scan slows down.")

    async def read() -> None:
        nonlocal total
        namespace = lazy.Namespace(await lazy.cluster.reach(options), say_once)
        scanner = lazy.Scanner(namespace, start, query, counts)
        total = await scanner.total()
        reading = f"Reading {total:,} workflow runs in {namespace.name}, {_period(start)}."
        err.print(plain(reading), soft_wrap=True)
        with progress_bar("Reading", total) as advance:
            await scanner.run(advance)

    stopped, status = "", 0
    try:
        run(read())
    except typer.Exit as interrupt:
        stopped, status = "it was interrupted", interrupt.exit_code
    except OncewardError as error:
        if not counts.read:
            raise
        stopped, status = str(error), 1
    if counts.unreadable and not stopped:
        stopped, status = f"Temporal could not give {counts.unreadable:,} of the histories", 1
    if stopped:
        read_of = f"{counts.read:,}" + (f" of {total:,}" if total else "")
        stopped = f"This scan is partial, with {read_of} workflow runs read: {stopped}."
    show(json, _document(counts, bool(stopped)), *_report(counts, start, stopped))
    for line in (*_notes(counts), *_LIMITS) if json else ():
        err.print(plain(line), soft_wrap=True)
    if stopped:
        err.print(plain(stopped, "red"), soft_wrap=True)
    raise typer.Exit(status)


def _period(start: datetime) -> str:
    return f"since {start:%Y-%m-%d %H:%M} UTC"


def _document(counts: "lazy.Counts", partial: bool) -> dict[str, Any]:
    ranked = counts.worst_first()
    activities = [
        {
            "type": name,
            "runs": it.runs,
            "retried": it.retried,
            "suspect": it.suspect.count,
            "workflows": sorted(it.suspect.workflows),
        }
        for name, it in ranked
    ]
    failed = [
        {"type": name, "runs": it.failed.count, "workflows": sorted(it.failed.workflows)}
        for name, it in ranked
        if it.failed.count
    ]
    rare = {"failed_in_doubt": failed, "partial": partial}
    return {"activities": activities} | {key: value for key, value in rare.items() if value}


def _report(counts: "lazy.Counts", start: datetime, stopped: str) -> Iterator[str | Table]:
    ranked, period = counts.worst_first(), _period(start)
    if stopped:
        yield stopped
    if not ranked:
        yield f"No activity shows {period} in the {counts.read:,} workflow runs that were read."
        yield from _notes(counts)
        return
    yield f"Activities {period}, in {counts.read:,} workflow runs:"
    rows = [(name, it.runs, it.retried, it.suspect.count, it.failed.count) for name, it in ranked]
    headers = ("Activity", "Runs", "Retried", "Suspect", "Failed in doubt")
    summary = table(headers, ((name, *(f"{n:,}" for n in numbers)) for name, *numbers in rows))
    summary.columns[0].overflow = "fold"
    for column in summary.columns[1:]:
        column.justify = "right"
    yield summary
    yield "Suspect: retried after an attempt that may have acted, so it may have acted twice."
    yield "Failed in doubt: it gave no result, but its last attempt may have acted."
    for name, it in ranked:
        yield from _doubts(f"{name}, suspect", it.suspect)
        yield from _doubts(f"{name}, failed in doubt", it.failed)
    yield ""
    yield from _notes(counts)
    yield from _LIMITS
    yield ""
    doubted = [(name, it) for name, it in ranked if it.suspect.count or it.failed.count]
    if worst := next((name for name, it in doubted if not it.guarded), None):
        yield from _how_to_guard(worst)
    else:
        yield "No activity without `once` shows an attempt in doubt."


def _doubts(title: str, doubts: "lazy.Doubts") -> Iterator[str]:
    if doubts.count:
        causes = sorted(doubts.causes.items(), key=lambda it: (-it[1], it[0]))
        yield ""
        yield f"{title}: " + ", ".join(f"{cause} ({count:,})" for cause, count in causes)
        first = [f"  {each}" for each in sorted(doubts.workflows)[:_SHOWN]]
        yield from and_more(first, len(doubts.workflows))


def _notes(counts: "lazy.Counts") -> Iterator[str]:
    notes = {
        "Workflow runs that had gone before they were read": counts.gone,
        "Workflow runs that began with a reset, which may repeat activities": counts.reset,
        "Local activities left out, since a payload holds their name": counts.unnamed_local,
        "Activities left out, since a cancel while they waited erased any earlier attempts": (
            counts.cancelled_waiting
        ),
    }
    yield from (f"{note}: {count:,}" for note, count in notes.items() if count)
    if guarded := [name for name, it in counts.worst_first() if it.guarded]:
        yield "These have `once`, so ask `onceward list --needs-person`: " + ", ".join(guarded)


def _how_to_guard(activity: str) -> Iterator[str]:
    """The name is anybody's text, so it stands in the code only as a literal or as a slug."""
    slug = re.sub(r"[^a-z0-9]+", "_", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", activity).lower())
    slug = slug[:60].strip("_")
    if not slug.isidentifier() or keyword.iskeyword(slug) or slug in ("activity", "once"):
        slug = f"run_{slug}".rstrip("_")
    yield from (
        f"To guard {activity}, add `once` to it and give the client the plugin.",
        "For `order_id`, put the arguments that name the action.",
        "",
        "    from onceward import Onceward, once",
        "",
        "    @activity.defn" + ("" if slug == activity else f"(name={activity!r})"),
        f'    @once("{slug}", identity=["order_id"], scope="prod", probe=None)',
        f"    async def {slug}(order_id: str) -> str: ...",
        "",
        '    client = await Client.connect(address, plugins=[Onceward("sqlite:///ledger.db")])',
        "",
        "As it stands, any failure waits for a person. To need none, give `once` the exceptions",
        "that prove nothing happened (`rejected`, `not_sent`) and a lookup (`probe`).",
        "Several hosts need a postgresql:// ledger. Commands find a ledger by ONCEWARD_LEDGER.",
        "See docs/guides/once.md.",
    )
