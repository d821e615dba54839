"""What is offered to an operator."""

from onceward.core.protocol.operator_actions import Verb, legal
from tests.support.pad import ANA


async def test_cancel_is_not_offered_on_a_parked_effect_but_is_obeyed(books):
    parked, sending = await books.send("parked"), await books.send("sending", None)
    allowed = await books.act(await books.send("allowed"), Verb.RESEND)
    assert [Verb.CANCEL in legal(it) for it in (parked, sending, allowed)] == [False, True, True]
    acted = await books.operator.act(Verb.CANCEL, parked.effect_id, ANA, None)
    assert (acted.result, bool(acted.record.cancellation)) == ("too_late", True)
