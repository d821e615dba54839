"""Finding out whether a destination's declaration is true, by sending it real samples."""

import asyncio
import dataclasses
import secrets
import time
import uuid
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

from msgspec.structs import replace

from onceward import Exists
from onceward.activities import calls
from onceward.core.errors import InvalidEffect, OncewardError
from onceward.core.model.answers import (
    Absent,
    Answer,
    Flaw,
    Indeterminate,
    Match,
    Ok,
    Present,
    ProbeResult,
)
from onceward.core.model.declaration import spell
from onceward.core.model.effects import Effect, Role, intent_of, type_of
from onceward.core.model.identity import reference_of, stamp_of
from onceward.destinations._http.wire import EXCHANGES
from onceward.destinations.base import Destination, Outbound
from onceward.ledger import Ledger, schema, witnesses

SAMPLE_PREFIX = "onceward-verify"


class Grade(StrEnum):
    OK = "ok"
    NOTE = "note"
    WARNING = "warning"
    FAILED = "failed"


@dataclass(frozen=True)
class Observation:
    check: str
    grade: Grade
    detail: str


def observed(check: str, good: object, detail: str, bad: Grade = Grade.FAILED) -> Observation:
    return Observation(check, Grade.OK if good else bad, detail)


def passed(found: list[Observation]) -> bool:
    return all(each.grade is not Grade.FAILED for each in found)


def sample(model: type[Effect], given: dict[str, Any]) -> Effect:
    """Missing text is made up. Numbers never are, since they may be money."""
    declared, text = type_of(model), _sample_text()
    filled = {
        field: text
        for field, role in declared.roles.items()
        if (field in declared.required or role is Role.WORDING) and declared.kinds[field] == {str}
    }
    try:
        return model.from_fields({**filled, **given})
    except InvalidEffect as error:
        advice = f"""give a harmless value, as in --fields '{{"{error.field}": ...}}'"""
        raise InvalidEffect(error.field, f"{error.problem}; {advice}") from None


class Trial:
    """One effect under a reference that has never been used. No ledger is involved."""

    def __init__(self, destination: Destination, effect: Effect, scope: str | None = None) -> None:
        self._destination, self._declared = destination, destination.declaration
        scope = scope or next(iter(self._declared.accounts), "*").replace("*", SAMPLE_PREFIX)
        if self._declared.account(scope) is None:
            raise InvalidEffect("scope", f"{destination.name} has no credentials for it")
        intent = intent_of(effect, scope)
        subject = replace(intent.subject, effect_id=secrets.token_hex(32))
        self.reference = stamp_of(reference_of(subject.effect_id), self._declared.reference_style)
        self._outbound = Outbound(
            subject, self.reference, type(effect), intent.payload, 0, time.time()
        )
        self._exchanges: list[str] = []

    def explained(self, observation: Observation) -> Observation:
        """A failure, with the last request and reply that led to it."""
        if observation.grade is not Grade.FAILED or not self._exchanges:
            return observation
        lines = [observation.detail, self._exchanges[-1]]
        if self._declared.probes and observation.check not in ("send", "progress"):
            lines.append(f"looked at: {self._destination.looks_at}")
        return dataclasses.replace(observation, detail="\n".join(lines))

    async def send(self, watched: bool = True) -> Answer:
        limit = self._declared.send_timeout
        outbound = self._within(limit)
        watch = calls.new_watch(self._destination, outbound) if watched else None
        sending = asyncio.create_task(calls.send(self._destination, outbound, watch))
        await asyncio.wait([sending], timeout=limit + 1)
        sending.cancel()
        return await sending

    async def probe(self, destination_id: str | None = None) -> ProbeResult:
        outbound = self._within(self._declared.probe_timeout)
        asked = dataclasses.replace(outbound, destination_id=destination_id)
        return await calls.probe(self._destination, [asked])

    def has_field_value(self, value: str | None) -> bool:
        return value in [str(each) for each in self._outbound.fields.values()]

    async def leave_witness(self, ledger: Ledger) -> Observation:
        sent, account = self._outbound, self._declared.account(self._outbound.scope) or ""
        sample = witnesses.Sample(sent.subject, sent.reference, sent.payload, sent.since)
        try:
            exists = await ledger.run(schema.exists)
            async with ledger.existing() if exists else ledger:
                where = witnesses.place(self._destination.name, account)
                await ledger.run(witnesses.keep_sample, where, sample)
        except OncewardError as error:
            return Observation("witness", Grade.WARNING, f"none was left: {error}")
        detail = f"{ledger.database.label} checks the probe on {self.reference}; keep that object"
        return Observation("witness", Grade.NOTE, detail)

    async def poll(self, patience: float, copies: int = 1) -> tuple[ProbeResult, float]:
        """Probe until so many objects show. Returns the last result, and when it began."""
        start, pause = time.monotonic(), 0.05
        while True:
            waited, probe_result = time.monotonic() - start, await self.probe()
            if _count(probe_result) >= copies or waited >= patience:
                return probe_result, waited
            pause = min(pause * 2, 5)
            await asyncio.sleep(min(pause, patience - waited))

    def _within(self, seconds: float) -> Outbound:
        EXCHANGES.set(self._exchanges)
        return dataclasses.replace(self._outbound, deadline=time.monotonic() + seconds)


async def verify(
    destination: Destination,
    samples: list[Effect],
    patience: float = 30,
    scope: str | None = None,
    ledger: Ledger | None = None,
) -> list[Observation]:
    """Send each sample once and the first twice. Fails what is declared but was not seen.

    If all passes, the last sample becomes a witness in `ledger`.
    """
    declared, sent = destination.declaration, []
    found: list[Observation] = []
    for effect in samples:
        trial = Trial(destination, effect, scope)
        answer = await trial.send()
        if not isinstance(answer, Ok):
            detail = f"{type(answer).__name__}: {answer.reason}"
            return [*found, trial.explained(observed("send", False, detail))]
        sent.append((trial, answer))
        found.append(
            observed("send", True, f"made {answer.id or 'an object'} as {trial.reference}")
        )
        if destination.declares_id and not answer.id:
            return [*found, trial.explained(observed("send", False, "id_field matches nothing"))]
        if answer.id and answer.id in [it.id for _, it in sent[:-1]]:
            # Nothing that follows can count objects.
            same = f"two samples have the id {answer.id}; check id_field"
            counted = declared.probes or declared.key_window is not None
            return [*found, Observation("id", Grade.FAILED if counted else Grade.WARNING, same)]
        if declared.progress and declared.progress.url:
            followed = await trial.probe(answer.id)
            found.append(
                trial.explained(observed("progress", _count(followed), _describe(followed)))
            )
        if declared.probes:
            found.append(trial.explained(await _check_probe(destination, trial, answer, patience)))
            if found[-1].grade is Grade.FAILED:
                break
    if declared.probes:
        # Asked once there is something to mistake for it.
        unsent = Trial(destination, _another(samples[0]), scope)
        probe_result = await unsent.probe()
        absent = observed(
            "unknown reference", isinstance(probe_result, Absent), _describe(probe_result)
        )
        found.append(unsent.explained(absent))
    else:
        found.append(Observation("probe", Grade.NOTE, "none is declared"))
    (first, first_answer), (last, _) = sent[0], sent[-1]
    found.append(first.explained(await _check_key(destination, first, first_answer, patience)))
    if ledger and declared.probes and passed(found):
        found.append(await last.leave_witness(ledger))
    return found


def _another(effect: Effect) -> Effect:
    """For a probe that goes by facts. Only what we made up is changed, as the rest must be real."""
    fields, declared = effect.model_dump(by_alias=True), type_of(type(effect))
    fresh = {
        it: _sample_text() for it in declared.identity if str(fields[it]).startswith(SAMPLE_PREFIX)
    }
    return effect.from_fields(fields | fresh) if fresh else effect


def _sample_text() -> str:
    return f"{SAMPLE_PREFIX}-{uuid.uuid4().hex[:8]}"


async def _check_probe(
    destination: Destination, trial: Trial, answer: Ok, patience: float
) -> Observation:
    bound = destination.declaration.settle_within
    probe_result, waited = await trial.poll(patience)
    if not (ids := [match.id for match in _matches(probe_result)]):
        advice = "Check that the reference is stored, and the probe's URL and fields."
        return observed(
            "probe", False, f"after {spell(waited)} it {_describe(probe_result)}. {advice}"
        )
    if len(ids) > 1:
        return observed("probe", False, f"one send shows as {len(ids)} objects; is it retried?")
    if None not in (answer.id, ids[0]) and ids != [answer.id] and not trial.has_field_value(ids[0]):
        mismatch = f"the send's id is {answer.id} and the probe's {ids[0]}"
        return observed("probe", False, f"{mismatch}, which would be counted as two objects")
    if bound is not None and waited > bound:
        return observed("probe", False, f"it took {spell(waited)}; settle_within is {spell(bound)}")
    when = f"after {spell(waited)}" if waited > 0.01 else "at the first try"
    return observed("probe", True, f"the reference survived, and was found {when}")


async def _check_key(
    destination: Destination, trial: Trial, first: Ok, patience: float
) -> Observation:
    declared, again = destination.declaration, await trial.send()
    honoured, seen = False, f"the repeat was answered {type(again).__name__}"
    if isinstance(again, Exists):
        honoured, seen = True, "the repeat was refused because it exists"
    elif isinstance(again, Ok) and first.id and again.id:
        honoured = first.id == again.id
        seen = f"the repeat gave {again.id}" + ("" if honoured else f" beside {first.id}")
    elif isinstance(again, Ok):
        seen = "the replies have no id, so a second object can't be ruled out"
    if isinstance(again, Ok) and declared.probes and (honoured or not (first.id and again.id)):
        probe_result, _ = await trial.poll(min(patience, 1) if honoured else patience, copies=2)
        if _count(probe_result) or not honoured:  # A broken probe says nothing against equal ids.
            honoured = _count(probe_result) == 1
            seen = f"after a repeat it {_describe(probe_result)}"
    verdict = f"{'honoured' if honoured else 'not honoured'}: {seen}"
    if declared.key_window is None:
        return Observation("key", Grade.NOTE, f"{verdict}; none is declared")
    if honoured:
        verdict += f" (that it lasts for {spell(declared.key_window)} was not tested)"
    return observed("key", honoured, verdict)


def _matches(probe_result: ProbeResult) -> list[Match]:
    found = probe_result.matches if isinstance(probe_result, Present) else ()
    return [match for match in found if match.flaw is not Flaw.IGNORED]


def _count(probe_result: ProbeResult) -> int:
    return len(_matches(probe_result))


def _describe(probe_result: ProbeResult) -> str:
    if isinstance(probe_result, Indeterminate):
        return f"reads as indeterminate: {probe_result.reason}"
    return (
        f"reads as present, {_count(probe_result)} time(s)"
        if _count(probe_result)
        else "reads as absent"
    )
