"""The plans of bulk actions, and how far each has got.

A plan holds only effect ids and versions. Those versions, and nothing in here, are what keeps a
step from being applied twice: an action that sends or settles is refused at an old version.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum

from sqlalchemy import Connection, func
from sqlmodel import col, delete, insert, select, update

from onceward.ledger.database import Database
from onceward.ledger.tables import PlanRow as PlanRow
from onceward.ledger.tables import StepRow as StepRow
from onceward.ledger.tables import load

KEPT_FOR = 24 * 3600
MAX_PER_OWNER = 50


class StepStatus(StrEnum):
    PENDING = "pending"
    DONE = "done"
    NEEDS_RESULT = "needs_result"
    """Marked done, with its workflow still waiting for a result."""
    REFUSED = "refused"
    """Changed since the plan was made, or too late to cancel."""
    GONE = "gone"
    """Never to be applied, since its workflow has gone on without it."""


class PlanState(StrEnum):
    DRY_RUN = "dry_run"
    RUNNING = "running"
    STOPPED = "stopped"
    """By a person, an error or the end of its process. A person can have it finished."""
    FINISHED = "finished"


@dataclass(frozen=True)
class Progress:
    total: int
    done: int = 0
    refused: int = 0
    need_results: int = 0
    """Of those that are done."""

    @property
    def remaining(self) -> int:
        return self.total - self.done - self.refused


@dataclass(frozen=True)
class StoredPlan:
    row: PlanRow
    state: PlanState
    progress: Progress


def save(database: Database, plan: PlanRow, steps: Sequence[tuple[str, int, StepStatus]]) -> None:
    """Each step is an effect's id, its version and a status. Old plans make room."""
    rows = [
        {
            "plan_id": plan.id,
            "position": at,
            "effect_id": effect_id,
            "version": version,
            "status": str(status),
        }
        for at, (effect_id, version, status) in enumerate(steps)
    ]
    with database.writing(["plans"]) as (connection, now):
        _delete_old(connection, plan.owner, now)
        connection.execute(insert(PlanRow).values(plan.model_dump() | {"updated_at": now}))
        database.insert(connection, StepRow, rows)


def get(
    connection: Connection, database: Database, plan_id: str, owner: str | None
) -> StoredPlan | None:
    now = database.now(connection)
    found = [row for row in _owned(connection, owner, now) if row.id == plan_id]
    return _with_progress(connection, found[0], now) if found else None


def unfinished(connection: Connection, database: Database, owner: str | None) -> list[StoredPlan]:
    """Those that were started, the latest first."""
    now = database.now(connection)
    started = (row for row in _owned(connection, owner, now) if row.run_id)
    found = (_with_progress(connection, row, now) for row in started)
    return [plan for plan in found if plan.state is not PlanState.FINISHED]


def steps(connection: Connection, plan_id: str, *statuses: StepStatus) -> list[StepRow]:
    query = select(StepRow).filter_by(plan_id=plan_id).where(col(StepRow.status).in_(statuses))
    return load(connection, query.order_by(col(StepRow.position)))


def start(database: Database, plan_id: str, run_id: str, lease: float) -> None:
    """Take the plan over from any other run."""
    with database.writing(["plans"]) as (connection, now):
        connection.execute(
            update(PlanRow)
            .filter_by(id=plan_id)
            .values(run_id=run_id, running_until=now + lease, stopped_because=None, updated_at=now)
        )


def is_running(connection: Connection, plan_id: str, run_id: str) -> bool:
    """False once the run has been stopped or taken over."""
    query = select(PlanRow).filter_by(id=plan_id, run_id=run_id, stopped_because=None)
    return bool(load(connection, query))


def record(
    database: Database, step: StepRow, status: StepStatus, run_id: str, lease: float
) -> None:
    with database.writing(["plans"]) as (connection, now):
        # If two runs have tried the step, it is the one that was not refused which counts.
        connection.execute(
            update(StepRow)
            .filter_by(plan_id=step.plan_id, position=step.position)
            .where(col(StepRow.status).in_([StepStatus.PENDING, StepStatus.REFUSED]))
            .values(status=status)
        )
        connection.execute(
            update(PlanRow)
            .filter_by(id=step.plan_id, run_id=run_id)
            .values(running_until=now + lease, updated_at=now)
        )


def stop_if_running(database: Database, plan_id: str, run_id: str | None, why: str) -> None:
    with database.writing(["plans"]) as (connection, _):
        connection.execute(
            update(PlanRow)
            .filter_by(id=plan_id, run_id=run_id, stopped_because=None)
            .values(stopped_because=why)
        )


def _owned(connection: Connection, owner: str | None, now: float) -> list[PlanRow]:
    query = select(PlanRow).filter_by(owner=owner).where(PlanRow.updated_at > now - KEPT_FOR)
    return load(connection, query.order_by(col(PlanRow.updated_at).desc()))


def _with_progress(connection: Connection, row: PlanRow, now: float) -> StoredPlan:
    query = select(StepRow.status, func.count()).filter_by(plan_id=row.id).group_by(StepRow.status)
    counts = Counter(dict(connection.execute(query).all()))
    progress = Progress(
        total=counts.total() - counts[StepStatus.GONE],
        done=counts[StepStatus.DONE] + counts[StepStatus.NEEDS_RESULT],
        refused=counts[StepStatus.REFUSED],
        need_results=counts[StepStatus.NEEDS_RESULT],
    )
    if row.running_until is None:
        state = PlanState.DRY_RUN
    elif not progress.remaining:
        state = PlanState.FINISHED
    elif row.stopped_because or row.running_until < now:
        state = PlanState.STOPPED
    else:
        state = PlanState.RUNNING
    return StoredPlan(row, state, progress)


def _delete_old(connection: Connection, owner: str | None, now: float) -> None:
    expired = load(connection, select(PlanRow).where(PlanRow.updated_at <= now - KEPT_FOR))
    oldest = _owned(connection, owner, now)[MAX_PER_OWNER - 1 :]
    # One that is half applied is the only list of what is left to do.
    spent = (PlanState.DRY_RUN, PlanState.FINISHED)
    surplus = [row for row in oldest if _with_progress(connection, row, now).state in spent]
    if ids := [row.id for row in expired + surplus]:
        connection.execute(delete(StepRow).where(col(StepRow.plan_id).in_(ids)))
        connection.execute(delete(PlanRow).where(col(PlanRow.id).in_(ids)))
