"""Real SDKs with their default settings, in a guarded activity, against a lost reply."""

import inspect

import pytest
import stripe
from temporalio import activity

from onceward import current, once
from tests.existing.flows import Call
from tests.once.clients import RETRYING
from tests.once.provider import LOSE


def paying(client, provider, **options):
    def pay(order: str) -> None:
        client(provider.url)

    async def pay_async(order: str) -> None:
        await client(provider.url)

    guard = once("pay", identity=["order"], scope="s", **options)
    return activity.defn(name="pay")(
        guard(pay_async if inspect.iscoroutinefunction(client) else pay)
    )


@pytest.mark.parametrize(("watch", "made"), [(True, 1), (False, 2)])
@pytest.mark.parametrize("client", RETRYING)
async def test_an_sdk_does_not_retry_behind_the_ledger(onceward_env, provider, client, watch, made):
    provider.script[path := RETRYING[client]] = [LOSE]
    pay = paying(client, provider, probe=lambda order: provider.visible(path), watch=watch)
    async with onceward_env(workflows=[Call], activities=[pay]) as env:
        assert await env.run(Call.run, "pay", ["A"], 3) is None
    assert len(provider.made[path]) == made


async def test_a_429_to_stripes_own_replay_frees_nothing(onceward_env, provider):
    provider.script["/v1/refunds"], provider.honours_keys = [LOSE, 429], True

    def refund(url):
        stripe.api_base = url
        stripe.Refund.create(charge="ch_1", api_key="sk_test_dummy")

    def probe(order):
        return provider.visible("/v1/refunds")

    pay = paying(refund, provider, probe=probe, key_window="24h", not_sent=stripe.RateLimitError)
    async with onceward_env(workflows=[Call], activities=[pay]) as env:
        await env.run(Call.run, "pay", ["A"], 3)
    assert (len(provider.requests), provider.counts()) == (2, {"v1/refunds": 1})


async def test_a_key_is_replayed_past_the_last_attempt(onceward_env, provider):
    provider.script["/v1/refunds"], provider.honours_keys = [LOSE, 429], True

    def refund(url):
        stripe.api_base = url
        stripe.Refund.create(
            charge="ch_1", api_key="sk_test_dummy", idempotency_key=current().reference
        )

    pay = paying(refund, provider, probe=None, key_window="24h", not_sent=stripe.RateLimitError)
    async with onceward_env(workflows=[Call], activities=[pay]) as env:
        await env.run(Call.run, "pay", ["A"], 1)
    assert (len(provider.requests), provider.counts()) == (3, {"v1/refunds": 1})
