"""Near ids, and the time filter."""

import pytest

from onceward.core.errors import InvalidEffect
from onceward.core.protocol.operator_actions import Verb
from onceward.ledger import search
from onceward.ledger.search import Filter
from onceward.operations import bulk


async def test_a_miss_offers_near_ids_and_a_bulk_action_takes_none(books):
    for order in ("ORD-1005", "ORD-10050", "77", "ÉTÉ-9"):
        await books.send(order)

    async def near(text, **more):
        return (await books.ledger.read(search.look, Filter(text, **more))).near

    for typed in ("1005", "ord-1005", "#ord 1005", "ORD1005"):
        assert await near(typed) == ["ORD-1005", "ORD-10050"]
    assert (await near("order 77"), await near("été-9")) == (["77"], ["ÉTÉ-9"])
    assert [await near(it) for it in ("ORD-1005", "%", "_", "\x00", "a-" * 9000)] == [[]] * 5
    assert await near("1005", scope="zeta") == []
    assert (await bulk.plan(books.operator, Filter("1005"), Verb.RESEND)).matched == 0


def test_a_time_is_utc_unless_it_says_otherwise():
    same = ("1970-01-02", "1970-01-02 00:00:00 UTC", "1970-01-02T02:00+02:00", "1970-01-02T00:00Z")
    assert {search.instant("since", it) for it in same} == {86400}
    with pytest.raises(InvalidEffect, match="since: must be a time"):
        search.instant("since", "yesterday")
