"""Effects that finish, or fail, after they were made."""

from functools import partial
from itertools import permutations

import pytest
from aiohttp import web

from onceward import ConfigError, FunctionDestination, Match, Progress, State
from onceward.activities.routes import Routes
from onceward.core.errors import ActionRefused
from onceward.core.model.answers import Ok
from onceward.core.model.identity import reference_of
from onceward.core.protocol import evidence, transitions
from onceward.core.protocol.operator_actions import Verb
from onceward.ledger.migrations.versions import r0003_workflows
from onceward.worker import notices, pruning
from tests.support.counter import FIRST, counter_in, migrate_again
from tests.support.pad import ANA, Refund
from tests.support.shop import open_shop, selling

PROGRESS = Progress("status", succeeded=["paid"], failed=["failed"], follow_for="30d")


class Bank:
    loses_replies = False

    def __init__(self, probes=True, first="pending"):
        self.refunds, self.first, self.probes = [], first, 0
        probe = self.probe if probes else None
        self.destination = FunctionDestination("bank", self.send, probe=probe, progress=PROGRESS)
        self.destination.has_webhook = True

    async def send(self, _, reference):
        self.refunds.append(
            {"id": f"re_{len(self.refunds)}", "ref": reference, "status": self.first}
        )
        if self.loses_replies:
            raise TimeoutError
        return dict(self.refunds[-1])

    async def probe(self, _, reference):
        self.probes += 1
        return [dict(each) for each in self.refunds if each["ref"] == reference]


async def reconcile(counter, seconds):
    end = counter.now + seconds
    while True:
        told = await counter.engine.observe(counter.effect_id, "refund.create")
        if not told.delay or counter.now + told.delay > end:
            counter.now = end
            return told
        counter.now += told.delay + 0.001


async def test_a_refund_that_fails_next_week_is_reopened_and_paid_once(tmp_path):
    async with counter_in(tmp_path, (bank := Bank()).destination) as counter:
        told = await counter.run(FIRST)
        assert (told.kind, told.receipt.progress, "pending" in told.message) == (
            "committed",
            "pending",
            True,
        )
        bank.refunds[0]["status"] = "paid"
        assert (await reconcile(counter, 7 * 86400)).outcome.progress == "succeeded"
        bank.refunds[0]["status"], bank.first = "failed", "paid"
        told, record = (await reconcile(counter, 4 * 86400)).outcome, await counter.record()
        assert (told.kind, told.progress) == ("failed", "failed")
        assert (record.attention, record.classification) == ("finding", "FAILED_LATER")
        assert ((await counter.run(FIRST)).kind, len(bank.refunds)) == ("failed", 1)
        await counter.act(Verb.REOPEN)
        assert (await counter.run()).receipt.destination_id == "re_1"
        told = await reconcile(counter, 40 * 86400)
        assert (told.outcome.progress, told.delay) == ("succeeded", None)
        assert ([each["status"] for each in bank.refunds], bank.probes < 150) == (
            ["failed", "paid"],
            True,
        )
        assert (await counter.record()).attention is None


async def test_a_refund_that_is_made_as_failed_is_not_called_done(tmp_path):
    async with counter_in(tmp_path, Bank(first="failed").destination) as counter:
        assert (await counter.run(FIRST)).kind == "failed"


async def test_with_a_probe_a_webhook_only_brings_it_forward(tmp_path):
    async with counter_in(tmp_path, (bank := Bank(first="paid")).destination) as counter:
        reference = (await counter.run(FIRST)).receipt.reference
        await notices.record(counter.engine, reference, "bank", Match("re_0", status="failed"))
        assert ((await reconcile(counter, 0)).outcome.progress, bank.probes) == ("succeeded", 1)


@pytest.mark.parametrize("last", ["paid", "failed"])
async def test_with_none_their_order_and_repeats_do_not_matter(tmp_path, last):
    ends = set()
    for number, order in enumerate(permutations(["reply", "pending", "paid", last])):
        (folder := tmp_path / str(number)).mkdir()
        async with counter_in(folder, Bank(probes=False).destination) as counter:
            route, apply = counter.engine.routes["refund.create"], counter.ledger.apply
            asking = partial(
                transitions.request,
                token="t",
                route=route,
                intent=counter.intent,
                caller=FIRST,
                retried=False,
            )
            claim = await apply(counter.effect_id, asking)
            for step in (*order, *order):
                if step == "reply":
                    answer = Ok("re_0", {"id": "re_0"}, "pending")
                    await apply(
                        counter.effect_id,
                        partial(evidence.record_answer, route=route, claim=claim, answer=answer),
                    )
                else:
                    await notices.record(
                        counter.engine, claim.stamp, "bank", Match("re_0", status=step)
                    )
            told, record = (
                await counter.engine.outcome(counter.effect_id, "first"),
                await counter.record(),
            )
            ends.add(
                (told.kind, told.progress, str(told.receipt), record.copies, len(record.findings))
            )
    assert [end[:2] for end in ends] == [
        ("committed", "succeeded") if last == "paid" else ("failed", "failed")
    ]


async def test_an_abandoned_send_that_failed_says_nothing_of_the_next_one(tmp_path):
    async with counter_in(tmp_path, (bank := Bank(probes=False)).destination) as counter:
        bank.loses_replies = True
        await counter.run(FIRST)
        await counter.act(Verb.ABANDON)
        await counter.act(Verb.REOPEN)
        await counter.run()
        old, new = bank.refunds
        await notices.record(counter.engine, old["ref"], "bank", Match(old["id"], status="failed"))
        record = await counter.record()
        assert (record.state, record.classification) == (State.AMBIGUOUS, "FAILED_LATER")
        assert (await counter.run(FIRST)).kind == "unknown"
        await notices.record(counter.engine, new["ref"], "bank", Match(new["id"], status="paid"))
        assert ((await counter.run(FIRST)).receipt.destination_id, len(bank.refunds)) == ("re_1", 2)


async def test_a_failure_admits_that_a_resend_may_have_landed_too(tmp_path):
    async with counter_in(tmp_path, (bank := Bank(probes=False)).destination) as counter:
        bank.loses_replies = True
        await counter.run(FIRST)
        await counter.act(Verb.RESEND)
        await counter.run()
        said = []
        for each in bank.refunds:
            failed = Match(each["id"], status="failed")
            await notices.record(counter.engine, each["ref"], "bank", failed)
            told, finding = await counter.run(FIRST), (await counter.record()).findings[-1]
            said.append((told.kind, "may have" in told.message, "may have" in finding.detail))
        assert said == [("failed", True, True), ("failed", False, False)]


async def test_a_webhook_about_what_was_never_sent_changes_nothing(tmp_path):
    async with counter_in(tmp_path, Bank(probes=False).destination) as counter:
        await counter.engine.accept(counter.intent, FIRST)
        before, reference = await counter.record(), reference_of(counter.effect_id)
        for stamp in (reference, f"{reference}_1", "ow_" + "0" * 32, "9410", ""):
            assert not await notices.record(counter.engine, stamp, "bank", Match("x"))
        assert await counter.record() == before


@pytest.fixture
async def job(tmp_path):
    """A shop with no lookup, which answers 202 with a job's id."""
    async with open_shop() as shop:
        shop.answer = lambda made: web.json_response({"id": made["id"]}, status=202)
        progress = Progress(
            "status", ["paid"], ["failed"], "1d", url=shop.url + "/{destination_id}"
        )
        async with selling(tmp_path, shop, ok=[202], progress=progress) as counter:
            assert (await counter.run(FIRST)).progress == "pending"
            yield counter, shop.objects


@pytest.mark.parametrize(
    ("status", "kind", "finding"),
    [("failed", "failed", "FAILED_LATER"), ("paid", "committed", None)],
)
async def test_a_job_is_followed_by_its_id(job, status, kind, finding):
    counter, [made] = job
    await reconcile(counter, 600)
    made["status"] = status
    await reconcile(counter, 2 * 86400)
    assert (await counter.run(FIRST)).kind == kind
    assert (await counter.record()).classification == finding


@pytest.mark.parametrize("vanishes", [False, True])
async def test_what_is_still_pending_at_the_end_needs_a_person(job, vanishes):
    counter, jobs = job
    made = jobs.pop() if vanishes else jobs[0]
    await reconcile(counter, 86000)
    assert (await counter.record()).attention is None
    await reconcile(counter, 86400)
    record = await counter.record()
    assert (record.attention, [it.kind for it in record.findings]) == ("finding", ["STILL_PENDING"])
    jobs[:] = [made | {"status": "paid"}]
    await counter.act(Verb.PROBE)
    assert (await reconcile(counter, 0)).outcome.progress == "succeeded"
    assert (await counter.record()).attention is None


async def test_what_is_pending_is_erased_only_once_a_person_has_accepted_that(job):
    counter, _ = job
    with pytest.raises(ActionRefused, match="still pending"):
        await counter.act(Verb.ERASE)
    await reconcile(counter, 2 * 86400)
    await counter.act(Verb.ACCEPT)
    await counter.act(Verb.ERASE)
    await reconcile(counter, 60)
    record = await counter.record()
    assert (record.erased, record.attention) == (True, None)


async def test_what_was_erased_before_its_progress_was_known_needs_a_person(tmp_path):
    bank = Bank(probes=False)
    bank.loses_replies = True
    async with counter_in(tmp_path, bank.destination) as counter:
        await counter.run(FIRST)
        await counter.act(Verb.MARK_DONE)
        await counter.act(Verb.ERASE)
        await reconcile(counter, 60)
        assert [it.kind for it in (await counter.record()).findings] == ["STILL_PENDING"]


@pytest.mark.parametrize(
    ("status", "findings"), [("pending", []), (None, []), ("failed", ["FAILED_LATER"])]
)
async def test_a_late_webhook_is_news_to_a_tombstone_only_if_it_failed(tmp_path, status, findings):
    async with counter_in(tmp_path, Bank(probes=False, first="paid").destination) as counter:
        reference = (await counter.run(FIRST)).receipt.reference
        for order in "ABCDE":  # The latest are kept as witnesses.
            counter.now += 10
            await counter.other(order)
        counter.now += 40 * 86400
        with counter.database.writing() as (connection, _):  # As the reconciler leaves it.
            connection.exec_driver_sql("UPDATE onceward_effects SET visit_at = NULL")
        assert [it async for it in pruning.pages(counter.ledger, 1, ANA)] == [(1, 5)]
        await notices.record(counter.engine, reference, "bank", Match("re_0", status=status))
        await reconcile(counter, 60)
        record = await counter.record()
        assert [it.kind for it in record.findings] == findings
        assert record.progress != "pending"


@pytest.mark.parametrize(("status", "visited"), [("pending", True), ("paid", False)])
async def test_an_upgrade_looks_again_at_what_was_left_pending(job, status, visited):
    counter, [made] = job
    made["status"] = status
    await reconcile(counter, 600)
    with counter.database.writing() as (connection, _):
        connection.exec_driver_sql("UPDATE onceward_effects SET visit_at = NULL")
    migrate_again(counter.database, r0003_workflows)
    with counter.database.engine.connect() as connection:
        due = connection.exec_driver_sql("SELECT visit_at FROM onceward_effects").scalar()
    assert (due is not None) == visited


def test_progress_needs_something_to_follow_it_by():
    bank = FunctionDestination("bank", Bank().send, probe=None, progress=PROGRESS)
    with pytest.raises(ConfigError, match="nothing to follow it by"):
        Routes({Refund: bank})
