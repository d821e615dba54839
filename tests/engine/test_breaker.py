"""Outages, through the real engine and ledger, on a clock that is moved by hand."""

import asyncio
from dataclasses import replace
from functools import partial

import pytest

from onceward import Absent, Ambiguous, Destination, Indeterminate, Match, NotSent, Ok, Present
from onceward.activities import not_before
from onceward.activities.engine import Engine
from onceward.activities.routes import Routes
from onceward.activities.waiting import together
from onceward.core.model.effects import intent_of
from onceward.core.model.states import Hold
from onceward.ledger import breakers
from tests.support.counter import FIRST, counter_in
from tests.support.pad import ANA, Refund


class Provider(Destination):
    def __init__(self, probes=False, **options):
        super().__init__("provider", probes=probes, **options)
        self.sends, self.made, self.probes = [], [], 0
        self.answer, self.sighting = lambda _: Ambiguous("HTTP 503"), Absent()

    async def send(self, outbound):
        self.sends.append(order := outbound.fields["order_id"])
        if answer := self.answer(outbound):
            return answer
        self.made.append(order)
        return Ok(order)

    async def probe(self, outbound):
        self.probes += 1
        return self.sighting

    def recover(self):
        self.answer, self.sighting = lambda _: None, Absent()


async def ask(counter, *orders, scope="acme"):
    intents = [intent_of(Refund(order_id=str(each)), scope) for each in orders]
    told = await asyncio.gather(*(counter.engine.perform(it, FIRST) for it in intents))
    return [each.outcome for each in told]


async def keep_asking(counter, seconds, orders, scope="acme"):
    for _ in range(seconds):
        counter.now += 1
        told = await ask(counter, *orders, scope=scope)
    return told


@pytest.mark.parametrize("probes", [False, True])
async def test_a_burst_into_an_outage_parks_a_few_and_the_rest_go_by_themselves(tmp_path, probes):
    async with counter_in(tmp_path, provider := Provider(probes)) as counter:
        await keep_asking(counter, 30, range(100))
        assert 5 <= len(provider.sends) <= 15
        parked = set(provider.sends)
        provider.recover()
        await keep_asking(counter, 20, range(100))
        assert sorted(provider.made) == sorted({*map(str, range(100))} - parked)
        assert await counter.ledger.read(breakers.tripped) == {}


async def test_lost_replies_whose_objects_are_found_are_no_outage(tmp_path):
    async with counter_in(tmp_path, provider := Provider(probes=True)) as counter:
        for order in range(12):
            provider.sighting = Present((Match(f"obj_{order}"),))
            assert (await keep_asking(counter, 2, [order]))[0].kind == "committed"
        assert len(provider.sends) == 12
        assert await counter.ledger.read(breakers.tripped) == {}


async def test_a_backlog_goes_evenly_and_a_new_effect_does_not_wait_for_it(tmp_path):
    async with counter_in(tmp_path, provider := Provider()) as counter:
        provider.answer = lambda _: NotSent("HTTP 429", 2)
        await ask(counter, *range(100))
        provider.recover()
        while not provider.made:
            await keep_asking(counter, 1, range(100))
        await keep_asking(counter, 5, range(100))
        assert 30 <= len(provider.made) <= 70
        assert not await counter.ledger.run(breakers.close, "provider", ANA)
        await ask(counter, *range(100))
        assert len(provider.made) <= 70
        assert (await ask(counter, "new"))[0].kind == "committed"
        await keep_asking(counter, 6, range(100))
        assert len(provider.made) == 101


async def test_a_breaker_that_keeps_opening_starves_no_effect(tmp_path):
    async with counter_in(tmp_path, provider := Provider()) as counter:
        provider.answer = lambda _: NotSent("HTTP 429", 1)
        await ask(counter, *range(40))
        for relapse in range(3):
            provider.recover()
            await keep_asking(counter, 2, range(40))
            provider.answer = lambda _: NotSent("HTTP 429", 1)
            await ask(counter, f"trips-{relapse}")
            await ask(counter, *(f"held-{relapse}-{number}" for number in range(40)))
        assert {*map(str, range(40))} <= {*provider.made}


async def test_a_driver_asks_about_nothing_that_is_held_and_delivers_all_of_it(tmp_path):
    async with counter_in(tmp_path, provider := Provider()) as counter:
        provider.answer = lambda _: NotSent("HTTP 429", 20)
        await ask(counter, "first")
        intents, asked = [intent_of(Refund(order_id=str(n)), "acme") for n in range(60)], []
        await asyncio.gather(*(counter.engine.accept(it, FIRST) for it in intents))

        async def resume(subject):
            asked.append(subject)
            return await counter.engine.resume(subject.effect_id, subject.effect_type)

        async def attempt():
            steps = {it.subject.effect_id: partial(resume, it.subject) for it in intents}
            due = await not_before.skip_held(counter.engine, steps)
            answers = await together([step() for step in due.values()])
            return [told.delay for told in answers if not told.outcome.kind.final]

        delays = await attempt()
        assert (asked, len(delays)) == ([], 1)
        provider.recover()
        give_up_at = counter.now + 45
        while delays and counter.now < give_up_at:
            counter.now += min(delays)
            delays = await attempt()
        assert (delays, sorted(map(int, provider.made))) == ([], list(range(60)))
        assert await attempt() == []


async def test_a_type_that_a_deploy_has_dropped_holds_up_no_other_effect_of_its_driver(tmp_path):
    async with counter_in(tmp_path, provider := Provider()) as counter:
        provider.recover()
        done, waiting = (intent_of(Refund(order_id=it), "acme") for it in ("done", "waiting"))
        await counter.engine.perform(done, FIRST)
        await counter.engine.accept(waiting, FIRST)
        steps = dict.fromkeys([done.subject.effect_id, waiting.subject.effect_id])
        due = await not_before.skip_held(Engine(counter.ledger, Routes({})), steps)
        assert list(due) == [waiting.subject.effect_id]


async def test_the_drivers_of_one_backlog_come_back_at_different_times(tmp_path):
    async with counter_in(tmp_path, provider := Provider()) as counter:
        provider.answer = lambda _: NotSent("HTTP 429", 20)
        await ask(counter, "first")
        intents = [intent_of(Refund(order_id=str(n)), "acme") for n in range(8)]
        await asyncio.gather(*(counter.engine.accept(it, FIRST) for it in intents))
        later = []
        for subject in (it.subject for it in intents):
            resume = partial(counter.engine.resume, subject.effect_id, subject.effect_type)
            due = await not_before.skip_held(counter.engine, {subject.effect_id: resume})
            later.append((await due[subject.effect_id]()).delay - (await resume()).delay)
        assert 0 <= min(later) < max(later) - not_before.JITTER / 2 < not_before.JITTER / 2


async def test_no_trial_is_risked_while_the_probe_fails_for_five_minutes(tmp_path):
    async with counter_in(tmp_path, provider := Provider(probes=True)) as counter:
        provider.sighting = Indeterminate("HTTP 503")
        for order in range(5):
            await ask(counter, order)
        [told] = await keep_asking(counter, 20, ["next"])
        assert (told.kind, told.hold, len(provider.sends)) == ("pending", Hold.BREAKER, 5)
        counter.now += 300
        await ask(counter, "next")
        assert len(provider.sends) == 6


async def test_retry_after_holds_the_destination(tmp_path):
    async with counter_in(tmp_path, provider := Provider()) as counter:
        provider.answer = lambda _: NotSent("HTTP 429", 5)
        await keep_asking(counter, 35, range(60))
        assert len(provider.sends) <= 12
        provider.recover()
        await keep_asking(counter, 16, range(60))
        assert len(provider.made) == 60


async def test_an_effect_that_always_fails_holds_up_no_other(tmp_path):
    async with counter_in(tmp_path, provider := Provider()) as counter:
        provider.answer = lambda it: "bad" in it.fields["order_id"] and NotSent("HTTP 500")
        await keep_asking(counter, 40, ["bad"])
        assert (await ask(counter, "good"))[0].kind == "committed"
        await keep_asking(counter, 100, bad := [f"bad-{number}" for number in range(6)])
        assert await counter.ledger.read(breakers.tripped)
        await keep_asking(counter, 31, [*bad, "later"])
        assert provider.made == ["good", "later"]


@pytest.mark.parametrize("accounts", [(), ("acme", "other")])
async def test_one_tenants_credential_holds_up_no_other_tenant(tmp_path, accounts):
    provider = Provider()
    provider.declaration = replace(provider.declaration, accounts=accounts)
    provider.answer = lambda outbound: outbound.scope == "acme" and NotSent("HTTP 401")
    async with counter_in(tmp_path, provider) as counter:
        assert (await keep_asking(counter, 3, range(20)))[-1].hold is Hold.BREAKER
        told = await ask(counter, *range(20), scope="other")
        assert {each.kind for each in told} == {"committed"}


async def test_an_operator_closes_it_and_it_is_logged_once(tmp_path, caplog):
    async with counter_in(tmp_path, provider := Provider()) as counter:
        await ask(counter, *range(20))
        assert caplog.text.count("onceward close-breaker") == 1
        provider.recover()
        assert await counter.ledger.run(breakers.close, "provider", ANA)
        assert (await ask(counter, 19))[0].kind == "committed"
        assert not await counter.ledger.run(breakers.close, "provider", ANA)


async def test_it_can_be_turned_off(tmp_path):
    async with counter_in(tmp_path, provider := Provider(breaker=False)) as counter:
        await ask(counter, *range(20))
        assert len(provider.sends) == 20


async def test_failing_probes_are_made_a_few_at_a_time(tmp_path):
    async with counter_in(tmp_path, provider := Provider(probes=True)) as counter:
        counter.deploy(unbroken := Provider(probes=True, breaker=False))
        await ask(counter, *range(50))
        assert len(unbroken.sends) == 50
        counter.deploy(provider)
        provider.sighting, counter.now = Indeterminate("HTTP 503"), counter.now + 60
        await ask(counter, *range(50))
        assert 5 <= provider.probes < 20


async def test_a_healthy_send_takes_two_commits_and_one_request(tmp_path):
    async with counter_in(tmp_path, provider := Provider(probes=True)) as counter:
        provider.recover()
        commits, writing = [], counter.database.writing
        counter.database.writing = lambda names: commits.append(names) or writing(names)
        await ask(counter, 1)
        assert (len(commits), provider.sends, provider.probes) == (2, ["1"], 0)
