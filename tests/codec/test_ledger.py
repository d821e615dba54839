"""The real engine and ledger under a payload codec."""

import asyncio
import logging
import sqlite3
import uuid
from contextlib import closing
from decimal import Decimal
from functools import partial

import pytest

from onceward import Ambiguous, Budget, Destination, Effect, Identity, Match, Ok, Rejected, Wording
from onceward.activities.engine import Engine
from onceward.activities.routes import Routes
from onceward.core.errors import CodecFailed
from onceward.core.model.callers import Caller
from onceward.core.model.effects import intent_of
from onceward.core.protocol import operator_actions
from onceward.core.protocol.operator_actions import Detail, Verb
from onceward.destinations.base import probe_result_of
from onceward.ledger import Ledger, ReadSet, salts
from onceward.ledger.codec import Codec
from onceward.worker.encoding import Encoder
from onceward.worker.reconciler import Reconciler
from tests.codec.marks import ACCOUNT, stored, traces
from tests.support.codec import Scrambling
from tests.support.pad import ANA
from tests.support.waiting import eventually

BY_ACCOUNT = Budget(sum="amount", limit=100, per="24h", by=["account"])


def payout(**options):
    class Payout(Effect, name="payout", **options):
        order: Identity[str]
        account: str
        amount: Decimal = Decimal(10)
        note: Wording[str] = ""

    return Payout


class Bank(Destination):
    def __init__(self, **declared):
        super().__init__("bank", probes=True, **declared)
        self.indexed = None
        self.made, self.paid_to, self.answer = [], [], lambda made: Ok(made.id, made.result)

    async def send(self, outbound):
        account = outbound.fields["account"]
        made = Match(f"po_{len(self.made)}", {"iban": account}, outbound.reference)
        if not isinstance(answer := self.answer(made), Rejected):
            self.made.append(made)
            self.paid_to.append(account)
        return answer

    async def probe(self, outbound):
        shown = self.made[: self.indexed]
        return probe_result_of([it for it in shown if it.reference == outbound.reference])


class Worker:
    def __init__(self, url, bank, codec, model):
        ledger = Ledger(url, codec=Codec(codec, of_worker=True))
        self.ledger, self.model = ledger, model
        self.engine = Engine(ledger, Routes({model: bank}))
        self.encoder = Encoder(ledger, self.engine.routes)

    async def ask(self, order="1", caller=None, **fields):
        intent = intent_of(self.model(order=order, **{"account": ACCOUNT} | fields), "acme")
        caller = caller or Caller(uuid.uuid4().hex)
        return (await self.engine.perform(intent, caller)).outcome

    async def act(self, told, verb, **detail):
        await self.ledger.apply(
            told.effect_id,
            lambda it: operator_actions.act(it, verb, ANA, it.record.version, Detail(**detail)),
        )

    async def record(self, order="1"):
        effect_id = intent_of(self.model(order=order, account=""), "acme").subject.effect_id
        return (found := await self.ledger.history(effect_id)) and found.record


@pytest.fixture
def bank():
    return Bank()


@pytest.fixture
async def start(ledger_url, bank):
    workers = []

    async def start(codec, **options):
        workers.append(worker := Worker(ledger_url, bank, codec, payout(**options)))
        await worker.engine.open()
        return worker

    yield start
    for worker in workers:
        await worker.engine.close()


@pytest.mark.parametrize("covered", [True, False])
async def test_the_account_is_nowhere_with_a_codec(start, bank, codec, ledger_url, caplog, covered):
    caplog.set_level(logging.DEBUG, "onceward")
    worker = await start(codec if covered else None, budgets=[BY_ACCOUNT])
    first = await worker.ask(caller=Caller("a", rationale=f"Kim gave me {ACCOUNT}"))
    again = await worker.ask(note=f"reworded {ACCOUNT}")
    assert (first.kind, again.kind) == ("committed", "duplicate")
    assert first.receipt.result == again.receipt.result == {"iban": ACCOUNT}
    assert "account" in (await worker.ask(account=f"{ACCOUNT}9")).message

    bank.answer = lambda _: Rejected(f"HTTP 422: {ACCOUNT} is closed")
    for asker in "bc":
        assert f"HTTP 422: {ACCOUNT} is closed" in (await worker.ask("2", Caller(asker))).message

    bank.answer = lambda _: Ambiguous(f"no word of {ACCOUNT}")
    found = await eventually(lambda: receipt_of(worker.ask("3")))
    assert (found.result, bank.paid_to) == ({"iban": ACCOUNT}, [ACCOUNT] * 2)

    logged = "".join(str(vars(it)) for it in caplog.records).encode()
    assert [bool(traces(it)) for it in (stored(ledger_url), logged)] == [not covered] * 2


async def receipt_of(asking):
    return (await asking).receipt


async def test_a_budget_and_an_approval_work_on_encoded_fields(start, bank, codec):
    worker = await start(codec, budgets=[BY_ACCOUNT], approval=True)

    async def approved(order, **fields):
        told = await worker.ask(order, **fields)
        assert told.hold == "approval"
        await worker.act(told, Verb.APPROVE)
        return await worker.ask(order, **fields)

    assert (await approved("1", amount=60)).kind == "committed"
    assert (await approved("2", amount=41)).hold == "budget"
    assert (await approved("3", amount=41, account="other")).kind == "committed"
    assert bank.paid_to == [ACCOUNT, "other"]


async def test_a_new_budget_counts_encoded_effects(start, bank, codec):
    await (await start(codec)).ask(amount=60)
    worker = await start(codec, budgets=[BY_ACCOUNT])
    assert (await worker.ask("2", amount=41)).hold == "budget"
    assert (await worker.ask("3", amount=40)).kind == "committed"


async def test_a_ledger_from_before_the_codec_goes_on_and_is_encoded(
    start, bank, codec, ledger_url
):
    old = await start(None, budgets=[BY_ACCOUNT], approval=True)
    for order in "12":
        await old.act(await old.ask(order, amount=30), Verb.APPROVE)
    await old.ask("1", amount=30)
    assert ACCOUNT.encode() in stored(ledger_url)

    worker = await start(codec, budgets=[BY_ACCOUNT], approval=True)
    for encoded in (False, True):
        if encoded:
            await worker.encoder.encode_what_is_due()
            assert ACCOUNT.encode() not in stored(ledger_url)
        again = await worker.ask("1", Caller("again"), amount=30)
        assert (again.kind, again.receipt.result) == ("duplicate", {"iban": ACCOUNT})
        assert (await worker.ask("1", amount=31)).kind == "conflict"
    assert (await worker.ask("2", amount=30)).kind == "committed"
    await worker.act(await worker.ask("3", amount=41), Verb.APPROVE)
    assert (await worker.ask("3", amount=41)).hold == "budget"
    assert bank.paid_to == [ACCOUNT] * 2


async def test_encoding_leaves_an_application_that_shares_the_file_its_version(
    sqlite_url, bank, codec
):
    old, new = (Worker(sqlite_url, bank, it, payout()) for it in (None, codec))
    await old.engine.open()
    await old.ask()
    with closing(sqlite3.connect(old.ledger.database.path)) as application:
        application.execute("PRAGMA user_version = 7")
        await new.encoder.encode_what_is_due()
        assert application.execute("PRAGMA user_version").fetchone() == (7,)
    assert ACCOUNT.encode() not in stored(sqlite_url)
    await asyncio.gather(old.engine.close(), new.engine.close())


@pytest.mark.parametrize("other", [None, Scrambling("another key")], ids=["none", "another"])
async def test_a_worker_without_the_codec_stores_and_sends_nothing(
    start, bank, codec, ledger_url, other
):
    await (await start(codec)).ask("1")
    worker = await start(other)
    for order in "12":
        with pytest.raises(CodecFailed):
            await worker.ask(order, Caller("later"))
    assert (len(bank.made), traces(stored(ledger_url))) == (1, [])


async def test_a_new_key_reads_what_the_old_one_wrote(start, bank):
    await (await start(Scrambling("old"))).ask("1", amount=5)
    await (await start(Scrambling("old", "new"))).encoder.encode_what_is_due()
    worker = await start(Scrambling("new"))
    assert (await worker.ask("2")).kind == "committed"
    assert (await worker.ask("2", amount=6)).kind == "conflict"
    with pytest.raises(CodecFailed):
        await worker.ask("1", Caller("later"), amount=5)
    assert len(bank.made) == 2


@pytest.mark.parametrize("trouble", [RuntimeError(f"no key for {ACCOUNT}"), "hang"], ids=type)
async def test_a_codec_that_fails_sends_nothing(start, bank, codec, monkeypatch, trouble):
    worker = await start(codec)
    await worker.ask("1")
    with monkeypatch.context() as patched:
        patched.setattr("onceward.ledger.codec.TIMEOUT", 0.05)
        codec.trouble = trouble
        for failing in (partial(worker.ask, "2"), worker.encoder.check):
            with pytest.raises(CodecFailed, match=r"payload codec's ..code raised") as caught:
                await failing()
            assert ACCOUNT not in str(caught.value)
    assert len(bank.made) == 1
    codec.trouble = None
    assert ((await worker.ask("2")).kind, len(bank.made)) == ("committed", 2)


@pytest.mark.parametrize("refused", [False, True])
async def test_an_answer_is_recorded_while_the_codec_fails_and_its_words_follow(
    start, bank, codec, ledger_url, refused
):
    worker = await start(codec)

    def answer(made):
        codec.trouble = RuntimeError()
        return Rejected(f"{ACCOUNT} is closed") if refused else Ok(made.id, made.result)

    async def settled():
        return (record := await worker.record()) and not record.open

    bank.answer, asking = answer, asyncio.ensure_future(worker.ask())
    await eventually(settled)
    assert (asking.done(), traces(stored(ledger_url))) == (False, [])
    codec.trouble = None
    for told in (await asking, await (await start(codec)).ask(caller=Caller("later"))):
        assert ACCOUNT in (told.message if refused else told.receipt.result["iban"])
    assert (len(bank.made), traces(stored(ledger_url))) == (int(not refused), [])


async def test_an_answer_outlives_a_worker_that_could_never_encode_it(
    start, bank, codec, monkeypatch
):
    first, second = await start(codec), await start(Scrambling())

    def answer(made):
        codec.trouble = RuntimeError()
        return Ok(made.id, made.result)

    bank.answer = answer
    monkeypatch.setattr("onceward.activities.engine.RECEIPT_PATIENCE", 0)
    with pytest.raises(CodecFailed):
        await first.ask()
    with pytest.raises(CodecFailed, match="answer is recorded"):
        await second.ask()
    monkeypatch.setattr("onceward.ledger.codec.LATE_FOR", 0)
    told = await second.ask()
    assert (told.kind, told.receipt.destination_id, len(bank.made)) == ("duplicate", "po_0", 1)


async def test_erasing_leaves_no_encoded_copy(start, bank, codec):
    worker = await start(codec)
    told = await worker.ask(caller=Caller("a", rationale="Kim asked"))
    assert len((await worker.ledger.history(told.effect_id)).encoded) == 3
    await worker.act(told, Verb.ERASE)
    assert (await worker.ledger.history(told.effect_id)).encoded == {}
    assert (await worker.ask(amount=11)).kind == "conflict"
    assert ((await worker.ask()).kind, len(bank.made)) == ("duplicate", 1)


class Throttled(Scrambling):
    refused = None

    async def decode(self, payloads):
        decoded = await super().decode(payloads)
        if self.refused and self.refused in decoded[0].data:
            raise TimeoutError
        return decoded


async def test_a_witness_that_cannot_be_decoded_does_not_hide_a_frozen_index(sqlite_url):
    bank, codec, caller = Bank(settle_within=0.1, send_timeout=0.2), Throttled(), Caller("a")
    worker = Worker(sqlite_url, bank, codec, payout())
    await worker.engine.open()
    await worker.ask("1")
    bank.indexed, answer, bank.answer = 1, bank.answer, lambda _: Ambiguous("reset")
    await worker.ask("2", caller)
    bank.answer, deadline = answer, (await worker.record("2")).last_claim.deadline

    async def past(moment):
        return await worker.ledger.now() > moment

    await eventually(lambda: past(deadline))
    await worker.ask("later")
    codec.refused = b'"later"'

    async def decided():
        told = await worker.ask("2", caller)
        return told.kind.final or told.hold == "blind"

    await eventually(decided)
    assert len(bank.made) == 3
    await worker.engine.close()


async def test_an_effect_under_a_retired_key_does_not_stop_the_reconciler(start, bank):
    bank.indexed, bank.answer = 0, lambda _: Ambiguous("reset")
    await (await start(Scrambling("old"))).ask()
    await (await start(Scrambling("old", "new"))).encoder.encode_what_is_due()
    worker = await start(Scrambling("new"))
    reconciler, before = Reconciler(worker.engine, 300), await worker.record()

    async def a_pass_meets_it():
        await worker.ledger.apply(
            before.effect_id, lambda tx: setattr(tx, "visit_at", 1), ReadSet(fields=False)
        )
        await reconciler.run_once(None, "queue")
        return worker.engine.health.streak("reconciler: probes")

    assert await eventually(a_pass_meets_it) == 1


class OnlyDecoding(Scrambling):
    async def encode(self, payloads):
        return [*payloads]


async def test_a_codec_that_does_not_encode_yet_stores_no_salt(start, bank, codec):
    first = await start(OnlyDecoding())
    await first.encoder.check()
    await first.encoder.encode_what_is_due()
    assert (await first.ask("1")).kind == "committed"
    assert await first.ledger.read(salts.read, "payout") is None
    second = await start(codec)
    assert [(await it.ask("2")).kind for it in (second, first)] == ["committed", "duplicate"]
    assert (await second.ask("1")).kind == "duplicate"
    assert (await first.ledger.read(salts.read, "payout")).startswith("encoded")


class OnlyLarge(Scrambling):
    async def encode(self, payloads):
        return await super().encode(payloads) if len(payloads[0].data) > 200 else [*payloads]


async def test_a_codec_that_leaves_small_payloads_alone_encodes_the_large(start, bank, ledger_url):
    bank.answer = lambda made: Ok(made.id, None)
    worker = await start(OnlyLarge())
    told = [(await worker.ask(note="long " * 50)).kind for _ in range(2)]
    assert (told, ACCOUNT.encode() in stored(ledger_url)) == (["committed", "duplicate"], False)


async def test_new_effects_outlive_a_key_that_is_retired_the_same_day(start, bank):
    await (await start(Scrambling("old"))).encoder.encode_what_is_due()
    with pytest.raises(CodecFailed, match="the salt of payout"):
        await (await start(Scrambling("new"))).encoder.check()
    await (await start(Scrambling("old", "new"))).encoder.encode_what_is_due()
    assert (await (await start(Scrambling("new"))).ask()).kind == "committed"
