"""Turning one workflow's events into the runs of its activities. It keeps only the open ones."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import msgspec
from temporalio.api.enums.v1 import EventType, PendingActivityState, TimeoutType
from temporalio.api.failure.v1 import Failure
from temporalio.api.history.v1 import HistoryEvent
from temporalio.api.workflow.v1 import PendingActivityInfo

from onceward.operations.scan.failures import Doubt, cause_doubt, doubt_of, is_guards

_LOCAL_MARKER, _GO_OR_JAVA_LOCAL_MARKER = "core_local_activity", "LocalActivity"
_BETWEEN_ATTEMPTS = (
    PendingActivityState.PENDING_ACTIVITY_STATE_SCHEDULED,
    PendingActivityState.PENDING_ACTIVITY_STATE_PAUSED,
)


@dataclass(frozen=True)
class Run:
    """One call of an activity, with all its attempts."""

    type: str
    retried: bool = False
    suspect: Doubt | None = None
    """Why the attempt before the last may have acted."""
    failed: Doubt | None = None
    """Why the last attempt may have acted, although it gave no result."""
    guarded: bool = False
    """Its own failures show that it has `once`."""

    def at_attempt(self, attempt: int, before: Failure) -> "Run":
        if attempt < 2:
            return self
        return replace(self, retried=True, suspect=doubt_of(before), guarded=is_guards(before))

    def ended_by(self, failure: Failure, doubt: Doubt | None) -> "Run":
        return replace(self, failed=doubt, guarded=self.guarded or is_guards(failure))


class _Time(msgspec.Struct, frozen=True):
    seconds: int
    nanos: int


class _LocalMarker(msgspec.Struct):
    """The SDK's own note, which passes no codec. The result lies beside it, and is not read."""

    activity_type: str
    attempt: int
    backoff: object = None
    original_schedule_time: _Time | None = None


class History:
    def __init__(self) -> None:
        self.unnamed_local = self.cancelled_waiting = 0
        self._open: dict[int, tuple[str, Run]] = {}
        """With the activity's id, by the event that scheduled it."""
        self._backing_off: dict[tuple[str, _Time | None], Failure] = {}
        self._task_lost = False
        self._repeating = False
        """Whether the latest completed workflow task came after one that was lost."""

    @property
    def has_open(self) -> bool:
        return bool(self._open)

    def ended(self, event: HistoryEvent) -> Run | None:
        """Take the next event, and return the run that it ends."""
        match event.event_type:
            case EventType.EVENT_TYPE_ACTIVITY_TASK_SCHEDULED:
                asked = event.activity_task_scheduled_event_attributes
                self._open[event.event_id] = asked.activity_id, Run(asked.activity_type.name)
            case EventType.EVENT_TYPE_ACTIVITY_TASK_STARTED:
                started = event.activity_task_started_event_attributes
                activity_id, run = self._open[started.scheduled_event_id]
                run = run.at_attempt(started.attempt, started.last_failure)
                self._open[started.scheduled_event_id] = activity_id, run
            case EventType.EVENT_TYPE_ACTIVITY_TASK_COMPLETED:
                completed = event.activity_task_completed_event_attributes
                return self._close(completed.scheduled_event_id)
            case EventType.EVENT_TYPE_ACTIVITY_TASK_CANCELED:
                cancelled = event.activity_task_canceled_event_attributes
                run = self._close(cancelled.scheduled_event_id)
                if cancelled.started_event_id:
                    return run
                self.cancelled_waiting += 1
            case EventType.EVENT_TYPE_ACTIVITY_TASK_FAILED:
                failed = event.activity_task_failed_event_attributes
                run = self._close(failed.scheduled_event_id)
                return run.ended_by(failed.failure, doubt_of(failed.failure))
            case EventType.EVENT_TYPE_ACTIVITY_TASK_TIMED_OUT:
                timed_out = event.activity_task_timed_out_event_attributes
                run, failure = self._close(timed_out.scheduled_event_id), timed_out.failure
                if timed_out.started_event_id:
                    return run.ended_by(failure, doubt_of(failure))
                if failure.HasField("cause"):  # It waited for a retry. Otherwise it never ran.
                    return run.ended_by(failure, cause_doubt(failure))
            case EventType.EVENT_TYPE_MARKER_RECORDED:
                return self._local(event)
            case EventType.EVENT_TYPE_WORKFLOW_TASK_FAILED:
                self._task_lost |= not reset_from(event)
            case EventType.EVENT_TYPE_WORKFLOW_TASK_TIMED_OUT:
                timeout = event.workflow_task_timed_out_event_attributes.timeout_type
                self._task_lost |= timeout == TimeoutType.TIMEOUT_TYPE_START_TO_CLOSE
            case EventType.EVENT_TYPE_WORKFLOW_TASK_COMPLETED:
                self._repeating, self._task_lost = self._task_lost, False
        return None

    def unfinished(self, pending: Iterable[PendingActivityInfo], running: bool) -> Iterator[Run]:
        """No event tells of an activity's attempts until it ends, but `describe` does."""
        described = {each.activity_id: each for each in pending}
        for activity_id, run in self._open.values():
            if (info := described.get(activity_id)) is None:
                self.cancelled_waiting += not running
                continue
            before, waiting = info.last_failure, info.state in _BETWEEN_ATTEMPTS
            if waiting and info.attempt < 2:
                continue
            if running:
                yield run.at_attempt(info.attempt, before)
            elif not waiting:
                yield run.at_attempt(info.attempt, before).ended_by(before, Doubt.WORKFLOW_CLOSED)
            else:  # The workflow closed, so the attempt that was due never began.
                yield run.at_attempt(info.attempt - 1, before).ended_by(before, doubt_of(before))

    def _close(self, scheduled_event_id: int) -> Run:
        return self._open.pop(scheduled_event_id)[1]

    def _local(self, event: HistoryEvent) -> Run | None:
        marker = event.marker_recorded_event_attributes
        if marker.marker_name not in (_LOCAL_MARKER, _GO_OR_JAVA_LOCAL_MARKER):
            return None
        try:
            note = msgspec.json.decode(marker.details["data"].payloads[0].data, type=_LocalMarker)
        except (IndexError, msgspec.DecodeError):
            self.unnamed_local += 1
            return None
        call = note.activity_type, note.original_schedule_time
        if note.backoff:  # It is retried after a timer. Quicker retries leave no failure behind.
            self._backing_off[call] = marker.failure
            return None
        before = self._backing_off.pop(call, Failure())
        run = Run(note.activity_type).at_attempt(note.attempt, before)
        if self._repeating:  # The server never heard of what that task ran.
            run = replace(run, retried=True, suspect=Doubt.WORKFLOW_TASK)
        return run.ended_by(marker.failure, doubt_of(marker.failure))


def reset_from(event: HistoryEvent) -> str:
    """If it marks a reset, the id of the run from which the events before it were copied."""
    return event.workflow_task_failed_event_attributes.base_run_id
