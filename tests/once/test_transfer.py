"""A workflow that refunds on any failure. Right is one deposit or one refund, never both."""

import asyncio
import json
from functools import partial

import pytest
import requests
from temporalio.client import WorkflowFailureError
from temporalio.exceptions import ApplicationError, CancelledError
from temporalio.worker import Replayer

from onceward import InvalidEffect, Onceward
from onceward.core.errors import WorkflowGone
from onceward.core.model.callers import Caller
from onceward.core.model.timeline import describe
from onceward.core.protocol.operator_actions import ActionResult, Verb
from onceward.ledger import search
from onceward.local.processes import free_port
from onceward.operations import bulk
from tests.once.bank import ANA, PAUSE, Transfer, bank_of, outlasts_its_attempts, post
from tests.once.provider import DROP, FAIL_AFTER, HANG, LOSE
from tests.support.command import onceward
from tests.support.waiting import eventually

DEPOSITED, REFUNDED = {"withdraw": 1, "deposit": 1}, {"withdraw": 1, "refund": 1}
FIRST = ["deposited", "deposit_1", 0]
# Absence is proved within two seconds.
BOUNDED = {"probed": True, "settle_within": 0.5, "send_timeout": 1}
# These transfers are their bank's first, so the probe has no witness.
TRUSTED = BOUNDED | {"sight_check": False}
both_kinds = pytest.mark.parametrize("local", [False, True], ids=["regular", "local"])


@pytest.fixture
def opened(onceward_env, provider):
    return partial(bank_of, onceward_env, provider)


async def replays(run):
    replayer = Replayer(workflows=[Transfer], plugins=[Onceward("sqlite:///never-opened.db")])
    await replayer.replay_workflow(await run.fetch_history())


async def test_a_healthy_call_adds_nothing_to_the_history(opened, provider):
    async with opened() as bank:
        run = await bank.transfer()
        assert await run.result() == FIRST
        events = (await run.fetch_history()).events
    assert len(events) == 5 + 6 * 2
    assert not any(it.activity_task_scheduled_event_attributes.header.fields for it in events)


@both_kinds
async def test_a_doubt_waits_for_a_person_and_their_result(opened, provider, local):
    provider.script["/deposit"] = [LOSE]
    async with opened() as bank:
        run = await bank.transfer(local=local)
        await outlasts_its_attempts(run)
        parked = await bank.deposit(attention="parked")
        for wrong in ("deposit_1", {"id": 1}, {}, None):
            with pytest.raises(InvalidEffect, match="is not what deposit returns"):
                await bank.act(Verb.MARK_DONE, parked, result=wrong)
        assert (await bank.act(Verb.MARK_DONE, parked)).result is ActionResult.NEEDS_RESULT
        lacking = await bank.deposit(attention="result")
        await bank.act(Verb.MARK_DONE, lacking, result={"id": "by hand", "note": "abc"})
        assert await run.result() == ["deposited", "by hand", 3]
        assert await bank.listed() == []
    assert provider.counts() == DEPOSITED
    await replays(run)


async def test_a_result_given_just_before_it_is_asked_for_is_on_no_list(opened, provider):
    provider.script["/deposit"] = [LOSE]
    async with opened() as bank:
        apply, asking, given = bank.ledger.apply, asyncio.Event(), asyncio.Event()

        async def held(effect_id, change, *more):
            if getattr(change, "__name__", "") == "ask_a_person":
                asking.set()
                await given.wait()
            return await apply(effect_id, change, *more)

        run = await bank.transfer()
        await outlasts_its_attempts(run)
        bank.ledger.apply = held
        await bank.act(Verb.MARK_DONE, await bank.deposit(attention="parked"))
        await asking.wait()
        lacking = await bank.deposit(attention="result")
        await bank.act(Verb.MARK_DONE, lacking, result={"id": "by hand", "note": "abc"})
        given.set()
        assert await run.result() == ["deposited", "by hand", 3]
        assert await bank.listed() == []


async def test_a_person_resends_or_abandons(opened, provider):
    provider.script["/deposit"] = [DROP, DROP]
    async with opened() as bank:
        run = await bank.transfer(attempts=1)
        await outlasts_its_attempts(run)
        await bank.act(Verb.RESEND, await bank.deposit(attention="parked"))
        await eventually(lambda: len(provider.requests) == 3)
        await bank.act(Verb.ABANDON, await bank.deposit(attention="parked"))
        assert (await run.result())[:3] == ["refunded", "ApplicationError", "EffectFailed"]
    assert provider.counts() == REFUNDED
    await replays(run)


async def test_a_lagging_probe_is_waited_for(opened, provider):
    provider.script["/deposit"], provider.lag = [LOSE], 1000
    async with opened(probed=True) as bank:
        run = await bank.transfer()
        await outlasts_its_attempts(run)
        provider.lag = 0
        assert await run.result() == FIRST
    assert provider.counts() == DEPOSITED


@pytest.mark.parametrize("script", [[], [LOSE]], ids=["replied", "probed"])
@pytest.mark.parametrize("size", [20_000, 1_500_000])
async def test_a_large_result_comes_back(opened, provider, script, size):
    provider.script["/deposit"], provider.padding = [*script], size
    async with opened(probed=True) as bank:
        assert await (await bank.transfer()).result() == ["deposited", "deposit_1", size]
        provider.lag = 1000  # So that only the ledger has it.
        assert await (await bank.transfer()).result() == ["deposited", "deposit_1", size]
    assert provider.counts() == DEPOSITED


async def test_an_erased_result_is_asked_of_a_person(opened, provider):
    async with opened() as bank:
        await (await bank.transfer()).result()
        await bank.act(Verb.ERASE, await bank.deposit())
        run = await bank.transfer()
        await outlasts_its_attempts(run)
        await bank.act(Verb.MARK_DONE, await bank.deposit(attention="result"), result={"id": "d"})
        assert await run.result() == ["deposited", "d", 0]
        erased = await bank.act(Verb.ERASE, await bank.deposit())
        assert (await bank.ledger.history(erased.record.effect_id)).payloads == {}
    assert provider.counts() == DEPOSITED


async def test_a_result_that_temporal_refuses_is_asked_of_a_person(opened, provider):
    provider.padding = 2_200_000
    async with opened() as bank:
        run = await bank.transfer()
        [lacking] = await eventually(bank.listed)
        provider.padding = 0
        await bank.act(Verb.MARK_DONE, lacking, result={"id": "short"})
        assert await run.result() == FIRST
    assert provider.counts() == DEPOSITED


async def test_an_activity_does_not_fail_while_another_workflow_may_send(opened, provider):
    async with opened() as bank:
        await eventually(lambda: paused(bank))
        patient = await bank.transfer()
        await outlasts_its_attempts(patient)
        hasty = await bank.transfer(deadline=1)
        await eventually(lambda: has_withdrawn(bank))
        await bank.operator.lift(*PAUSE)
        assert await patient.result() == await hasty.result() == FIRST
    assert provider.counts() == DEPOSITED


async def has_withdrawn(bank):
    return (await bank.deposit()).withdrawn


async def test_detached_changes_nothing_while_the_workflow_waits(opened, provider):
    async with opened(approval=True) as bank:
        await eventually(lambda: paused(bank))
        run = await bank.transfer(deadline=4)
        await bank.act(Verb.APPROVE, await bank.deposit(attention="approval"), detached=True)
        assert (await run.result())[0] == "refunded"
        assert (await bank.deposit()).state == "CANCELLED"


async def test_a_local_activity_with_no_limit_waits_as_a_regular_one(opened, provider):
    async with opened(approval=True) as bank:
        run = await bank.transfer(local=True, attempts=0)
        await outlasts_its_attempts(run)
        await bank.act(Verb.APPROVE, await bank.deposit(attention="approval"))
        assert await run.result() == FIRST


@both_kinds
async def test_a_pause_spends_no_attempt(opened, provider, local):
    provider.script["/deposit"] = [429, 429]
    async with opened(not_sent=requests.HTTPError) as bank:
        await eventually(lambda: paused(bank))
        run = await bank.transfer(local=local)
        await outlasts_its_attempts(run)
        await bank.operator.lift(*PAUSE)
        assert await run.result() == FIRST
        # During a timer, the reconciler would take the workflow for one that has gone on.
        events = (await run.fetch_history()).events
        assert not any(it.HasField("timer_started_event_attributes") for it in events)
    assert provider.counts() == DEPOSITED
    await replays(run)


async def paused(bank):
    """False until the worker has declared the type."""
    try:
        return await bank.operator.place(*PAUSE)
    except InvalidEffect:
        return False


@pytest.mark.parametrize("attempts", [0, 1])
async def test_a_deadline_ends_a_hold_and_withdraws_the_request(opened, provider, attempts):
    async with opened() as bank:
        await eventually(lambda: paused(bank))
        run = await bank.transfer(deadline=2, attempts=attempts)
        assert (await run.result())[:2] == ["refunded", "TimeoutError"]
        await bank.operator.lift(*PAUSE)
        assert ((await bank.deposit()).state, await bank.listed()) == ("CANCELLED", [])
    assert provider.counts() == REFUNDED
    await replays(run)


async def test_a_deadline_does_not_end_a_doubt(opened, provider):
    provider.script["/deposit"], provider.lag = [LOSE], 1000
    async with opened(probed=True) as bank:
        run = await bank.transfer(deadline=1, attempts=0)
        await eventually(lambda: ended_activities(run, 2))
        provider.lag = 0
        assert await run.result() == FIRST
    assert provider.counts() == DEPOSITED


async def ended_activities(run, count):
    kinds = ("completed", "failed", "timed_out")
    events = (await run.fetch_history()).events
    return (
        sum(it.HasField(f"activity_task_{k}_event_attributes") for it in events for k in kinds)
        >= count
    )


async def test_one_503_is_proved_lost_and_resent(opened, provider):
    provider.script["/deposit"] = [503]
    async with opened(**TRUSTED) as bank:
        assert await (await bank.transfer()).result() == FIRST
    assert provider.counts() == DEPOSITED


@both_kinds
async def test_a_last_attempt_that_is_proved_lost_fails_as_it_did(opened, provider, local):
    provider.script["/deposit"] = [503]
    async with opened(**TRUSTED) as bank:
        run = await bank.transfer(attempts=1, local=local)
        said = await run.result()
        assert (said[:3], "503" in said[3]) == (["refunded", "ApplicationError", "HTTPError"], True)
        assert await bank.listed() == []
    assert provider.counts() == REFUNDED
    await replays(run)


async def test_what_was_not_sent_is_withdrawn_and_can_be_asked_for_afresh(opened, provider):
    urls, tries = [f"http://127.0.0.1:{free_port()}"], []

    def deposit():
        tries.append(1)
        return post(f"{urls[-1]}/deposit")

    async with opened(deposit, not_sent=requests.ConnectionError) as bank:
        run = await bank.transfer()
        assert (await run.result())[:3] == ["refunded", "ApplicationError", "ConnectionError"]
        record, engine = await bank.deposit(), bank.plugin.engine
        assert (len(tries), record.state, await bank.listed()) == (3, "CANCELLED", [])
        urls.append(provider.url)
        # An attempt that Temporal had timed out wakes up.
        intent = engine.routes.intent("deposit", "bank", {"order": "T-1"})
        late = Caller(record.sender.request_id, workflow_id=run.id, activity="deposit")
        assert (await engine.perform(intent, late)).outcome.kind == "denied"
        assert provider.counts() == REFUNDED
        assert await (await bank.transfer()).result() == FIRST


async def test_a_bank_that_stays_down_fails_the_workflow_and_leaves_nothing_listed(
    opened, provider
):
    down = partial(post, f"http://127.0.0.1:{free_port()}/pay")
    async with opened(down, refund=down, not_sent=requests.ConnectionError) as bank:
        with pytest.raises(WorkflowFailureError) as caught:
            await (await bank.transfer()).result()
        assert caught.value.cause.cause.type == "ConnectionError"
        records = (await bank.ledger.read(search.find, search.Filter())).records
        assert [it.state for it in records] == ["CANCELLED", "CANCELLED", "SETTLED_COMMITTED"]
        assert await bank.listed() == []
    assert provider.counts() == {"withdraw": 1}


class Invalid(Exception):
    pass


@pytest.mark.parametrize(
    ("error", "named"),
    [
        (Invalid("no such account"), ["Invalid"]),
        (ApplicationError("no such account", type="Invalid", non_retryable=True), []),
    ],
)
async def test_a_non_retryable_error_fails_at_once(opened, provider, error, named):
    provider.script["/deposit"] = [404]

    def deposit():
        requests.post(f"{provider.url}/deposit")
        raise error

    async with opened(deposit) as bank:
        said = await (await bank.transfer(non_retryable=named)).result()
        assert said == ["refunded", "ApplicationError", "Invalid", "no such account"]
        assert await bank.listed() == []
    assert provider.counts() == REFUNDED


@pytest.mark.parametrize(("step", "counts"), [(FAIL_AFTER, DEPOSITED), (503, REFUNDED)])
async def test_a_non_retryable_error_after_a_5xx_needs_proof(opened, provider, step, counts):
    provider.script["/deposit"] = [step]
    async with opened(**TRUSTED) as bank:
        said = await (await bank.transfer(non_retryable=["HTTPError"])).result()
    assert said[0] == "deposited" or said[2] == "HTTPError"
    assert (provider.counts(), provider.requests.count(("POST", "/deposit"))) == (counts, 1)


@pytest.mark.parametrize("declared", ["not_sent", "rejected"])
async def test_a_clients_own_error_is_no_refusal_after_a_5xx(opened, provider, declared):
    provider.script["/deposit"] = [FAIL_AFTER]
    async with opened(probed=True, **{declared: requests.HTTPError}) as bank:
        assert await (await bank.transfer()).result() == FIRST
    assert provider.counts() == DEPOSITED


@pytest.mark.parametrize("status", [200, 503])
async def test_the_functions_own_reading_of_its_last_reply_is_believed(opened, provider, status):
    provider.script["/deposit"] = [status]

    def deposit():
        requests.post(f"{provider.url}/deposit")
        raise Invalid("declined")

    async with opened(deposit, rejected=Invalid) as bank:
        assert (await (await bank.transfer()).result())[2:] == ["Invalid", "declined"]


@both_kinds
@pytest.mark.parametrize(
    "terms", [{"timeout": 1, "attempts": 1}, {"deadline": 1}, {"patience": 1}], ids=str
)
async def test_a_send_that_outlasts_a_timeout_is_waited_for(opened, provider, local, terms):
    provider.script["/deposit"], provider.lag = [HANG], 1000
    async with opened(probed=True, send_timeout=2) as bank:
        run = await bank.transfer(local=local, **terms)
        await outlasts_its_attempts(run)
        provider.lag = 0
        assert await run.result() == FIRST
        provider.ended.set()
    assert provider.counts() == DEPOSITED
    await replays(run)


async def test_a_workflows_own_timeout_withdraws_what_is_held(opened, provider):
    async with opened() as bank:
        await eventually(lambda: paused(bank))
        assert (await (await bank.transfer(patience=1)).result())[0] == "refunded"
        assert (await bank.deposit()).state == "CANCELLED"


async def test_a_refusal_reaches_the_workflow_as_it_was_raised(opened, provider):
    provider.script["/deposit"] = [402]
    async with opened(rejected=requests.HTTPError) as bank:
        said = await (await bank.transfer()).result()
    assert (said[2], said[3][:16]) == ("HTTPError", "402 Client Error")
    assert provider.counts() == REFUNDED


@pytest.mark.parametrize(("status", "declared"), [(429, "not_sent"), (404, "rejected")])
async def test_a_refused_receipt_says_nothing_of_the_charge(opened, provider, status, declared):
    provider.script["/receipts/rc_1a2b"] = [status] * 3

    def deposit():
        entry = post(f"{provider.url}/deposit")
        requests.get(f"{provider.url}/receipts/rc_1a2b?key=hunter2").raise_for_status()
        return entry

    async with opened(deposit, probed=True, **{declared: requests.HTTPError}) as bank:
        assert await (await bank.transfer()).result() == FIRST
        entries = (await bank.ledger.history((await bank.deposit()).effect_id)).entries
    assert provider.counts() == DEPOSITED
    story = " ".join(line for entry in entries for line in describe(entry).details)
    host = provider.url.removeprefix("http://")
    assert f"POST {host}/deposit: 200 (at " in story
    assert f"GET {host}/receipts/*: {status} (at " in story
    assert not any(secret in str(entries) for secret in ("hunter2", "rc_1a2b"))


async def test_a_connection_error_is_safe_to_declare(opened, provider):
    provider.script["/deposit"] = [LOSE]
    async with opened(probed=True, not_sent=(requests.ConnectionError,)) as bank:
        assert await (await bank.transfer()).result() == FIRST
    assert provider.counts() == DEPOSITED


@pytest.mark.parametrize("attempts", [0, 1])
@pytest.mark.parametrize("in_doubt", [False, True])
async def test_a_cancel_ends_the_wait_and_is_no_failure_unless_unsent(
    opened, provider, attempts, in_doubt
):
    provider.script["/deposit"] = [LOSE]
    async with opened() as bank:
        await eventually(lambda: in_doubt or paused(bank))
        run = await bank.transfer(attempts=attempts)
        await bank.deposit(hold="parked" if in_doubt else "paused")
        if attempts:
            await outlasts_its_attempts(run)
        await run.cancel()
        if in_doubt:
            with pytest.raises(WorkflowFailureError) as caught:
                await run.result()
            assert isinstance(caught.value.cause, CancelledError)
        else:
            assert (await run.result())[:2] == ["refunded", "CancelledError"]
            assert (await bank.deposit()).state == "CANCELLED"
    assert provider.counts() == (DEPOSITED if in_doubt else REFUNDED)
    await replays(run)


async def test_nothing_is_sent_for_a_workflow_that_has_refunded(
    opened, provider, tmp_path, temporal_address
):
    provider.script["/deposit"] = [DROP]
    async with opened() as bank:
        run = await bank.transfer()
        await bank.act(Verb.ABANDON, await bank.deposit(attention="parked"))
        assert (await run.result())[0] == "refunded"
        failed = await bank.deposit()
        plan = await bulk.plan(bank.operator, search.Filter(), Verb.REOPEN)
        assert (plan.records, plan.gone) == ([], [failed])
        env = {
            "ONCEWARD_LEDGER": str(bank.ledger.database.engine.url),
            "TEMPORAL_ADDRESS": temporal_address,
        }

        def command(*words, status=0):
            words = (*words, "--reason", "the customer asked")
            return asyncio.to_thread(onceward, *words, cwd=tmp_path, env=env, status=status)

        reopen = ("reopen", failed.effect_id, "--version", failed.version)
        for refused in (
            await command(*reopen, status=2),
            await command("bulk", "reopen"),
            await command("bulk", "reopen", "--execute", status=1),
        ):
            said = " ".join((refused.stdout + refused.stderr).split())
            assert "refund T-1 (SETTLED_COMMITTED" in said
            assert "--detached" in said
        assert (await bank.deposit()).version == failed.version
        done = json.loads((await command(*reopen, "--detached", "--json")).stdout)
        assert done["owner"] == "service"
        await bank.plugin.engine.resume(failed.effect_id, "deposit")
    assert provider.counts() == REFUNDED | DEPOSITED


async def test_a_resend_is_refused_as_soon_as_its_workflow_has_gone(opened, provider):
    provider.script["/deposit"] = [DROP]
    async with opened() as bank:
        run = await bank.transfer()
        parked = await bank.deposit(attention="parked")
        await outlasts_its_attempts(run)
        await run.terminate()
        with pytest.raises(WorkflowGone, match="withdraw T-1"):
            await bank.act(Verb.RESEND, parked)
        assert (await bank.act(Verb.RESEND, parked, detached=True)).record.accepted[
            0
        ].rationale == ANA.reason
