"""One thing asked for under two spellings or two names is sent once."""

import asyncio
import random
import string
import uuid
from datetime import datetime

import pytest

from onceward import Caseless, ConfigError, Effect, Exact, Identity, Onceward
from onceward.activities.engine import Engine
from onceward.activities.routes import Routes
from onceward.core.model import lookalikes
from onceward.core.model.callers import Caller
from onceward.core.model.controls import ControlKind, Target
from onceward.core.model.effects import intent_of, type_of
from onceward.core.model.lookalikes import Alias
from onceward.core.protocol import operator_actions
from onceward.core.protocol.operator_actions import Verb
from onceward.ledger import Ledger, controls
from onceward.ledger.renames import note_names
from onceward.worker import pruning
from tests.support.counter import FIRST, Till, counter_in
from tests.support.pad import ANA, Refund

UUID = "0f8fad5b-d9cb-469f-a165-70867728950e"
PAIRS = [
    ("ORD-3300", "ord-3300"),
    (UUID, UUID.upper()),
    (UUID, UUID.replace("-", "")),
    (UUID, f"{{{UUID}}}"),
    (UUID, f"urn:uuid:{UUID}"),
    (9410, "9410.0"),
    ("9410.00", 9410),
    ("ORD-3300", "ORD\u20113300"),
    ("ORD-3300", "ORD\u22123300"),
    ("ORD-3300", "ORD-3300\u200b"),
    ("ORD-3300", "\ufeffORD-33\u00ad00\ufe0f"),
    ("ORD 3300", "ORD\u00a0 3300"),
    ("ORD 3300", "ORD\t3300"),
    ("ORD-3300", "\uff2f\uff32\uff24\uff0d\uff13300"),
    ("STRASSE-1", "straße-1"),
    ("2026-03-01T10:00:00Z", "2026-03-01T11:00:00+01:00"),
    (datetime.fromisoformat("2026-03-01T10:00Z"), "2026-02-28t23:30:00.000-10:30"),
]


async def ask(counter, effect, scope="acme"):
    """It becomes the effect that the counter acts on."""
    counter.intent = intent_of(effect, scope)
    counter.effect_id = counter.intent.subject.effect_id
    return await counter.run(Caller(uuid.uuid4().hex))


@pytest.fixture
async def counter(tmp_path):
    async with counter_in(tmp_path, Till(probes=False)) as opened:
        yield opened


@pytest.mark.parametrize(("first", "second"), PAIRS)
async def test_the_second_spelling_is_held_and_names_the_first(counter, first, second):
    done = await ask(counter, Refund(order_id=first))
    held = await ask(counter, Refund(order_id=second))
    assert (held.kind, held.hold, len(counter.till.made)) == ("pending", "lookalike", 1)
    assert done.effect_id[:12] in held.message
    assert (await counter.record()).attention == "lookalike"
    assert (await ask(counter, Refund(order_id=first))).kind == "duplicate"


@pytest.mark.parametrize(
    ("first", "second"),
    [("ORD-1", "ORD 1"), ("10", "100"), ("1.5", "1.50.1"), ("01", "1"), ("é", "e"), ("1", "-1")],
)
async def test_other_ids_are_sent(counter, first, second):
    for each in (first, second):
        assert (await ask(counter, Refund(order_id=each))).kind == "committed"


def test_ordinary_ids_have_keys_of_their_own():
    draw, letters = random.Random(1), string.ascii_letters + string.digits
    ids = {str(number) for number in range(40_000)}
    ids |= {str(uuid.UUID(int=draw.getrandbits(128))) for _ in range(30_000)}
    ids |= {"re_" + "".join(draw.choices(letters, k=14)) for _ in range(30_000)}
    keys = {lookalikes.key("refund", "acme", lookalikes.spelling([each])) for each in ids}
    assert len(keys) == len(ids) == 100_000


@pytest.mark.parametrize(
    ("verb", "kind", "made"),
    [(Verb.RELEASE, "committed", 2), (Verb.CANCEL, "denied", 1), (Verb.MARK_DONE, "duplicate", 1)],
)
async def test_a_person_decides(counter, verb, kind, made):
    await ask(counter, Refund(order_id="A"))
    await ask(counter, Refund(order_id="a"))
    await counter.act(verb)
    assert ((await counter.run(FIRST)).kind, len(counter.till.made)) == (kind, made)
    assert (await ask(counter, Refund(order_id="a\u200b"))).hold == "lookalike"


async def test_its_release_says_nothing_of_a_restore(counter):
    await ask(counter, Refund(order_id="A"))
    await ask(counter, Refund(order_id="a"))
    controls.place(counter.database, ControlKind.RESTORE, Target.ALL, "", ANA)
    counter.now += 600
    await counter.act(Verb.RELEASE)
    assert ((await counter.run(FIRST)).hold, len(counter.till.made)) == ("release", 1)


async def test_a_cancelled_effect_is_not_paid_under_another_spelling(counter):
    subject = intent_of(Refund(order_id="A"), "acme").subject
    await counter.ledger.apply(
        subject.effect_id, lambda it: operator_actions.cancel(it, subject, ANA)
    )
    assert (await ask(counter, Refund(order_id="a"))).hold == "lookalike"


async def test_a_request_that_was_denied_is_compared_when_it_comes_again(counter):
    block = (counter.database, ControlKind.BLOCK, Target.ALL, "", ANA)
    controls.place(*block)
    assert (await ask(counter, Refund(order_id="A"))).kind == "denied"
    controls.lift(*block)
    assert (await ask(counter, Refund(order_id="a"))).kind == "committed"
    assert (await ask(counter, Refund(order_id="A"))).hold == "lookalike"


async def test_a_pruned_effect_counts(counter):
    for order in ["A", *range(5)]:  # The newest five are kept as witnesses.
        await ask(counter, Refund(order_id=order))
        counter.now += 10
    assert [it async for it in pruning.pages(counter.ledger, 1, ANA)] == [(1, 5)]
    assert (await ask(counter, Refund(order_id="a"))).hold == "lookalike"


async def test_a_guarded_activity_does_not_fail_while_it_may_be_the_other(counter):
    await ask(counter, Refund(order_id="A"))
    twin = intent_of(Refund(order_id="a"), "acme")
    caller = Caller("run.1", workflow_id="w", activity="pay")
    for told in (
        await counter.engine.give_up(twin, caller),
        await counter.engine.perform(twin, caller, attempts=0),
    ):
        assert (told.outcome.kind, told.withdrawn) == ("pending", False)
    counter.effect_id = twin.subject.effect_id
    await counter.act(Verb.RELEASE)
    assert (await counter.engine.perform(twin, caller, attempts=0)).withdrawn


async def test_the_message_says_if_the_other_did_not_happen(counter):
    counter.till.reject_next()
    await ask(counter, Refund(order_id="a"))
    assert "which was SETTLED_FAILED" in (await ask(counter, Refund(order_id="A"))).message


async def test_a_withdrawal_does_not_say_that_it_never_happened(counter):
    done = await ask(counter, Refund(order_id="A"))
    told = await counter.engine.withdraw(intent_of(Refund(order_id="a"), "acme"), FIRST)
    assert (told.outcome.kind, done.effect_id[:12] in told.outcome.message) == ("unknown", True)


async def test_it_does_not_expire(counter):
    class Brief(Effect, name="brief", expires_after="1m"):
        order_id: Identity[str]

    counter.deploy(counter.till, Brief)
    await ask(counter, Brief(order_id="A"))
    await ask(counter, Brief(order_id="a"))
    counter.now += 600
    assert (await counter.run(FIRST)).hold == "lookalike"


class Line(Effect, name="line"):
    token: Identity[Exact]
    order_id: Identity[str]


async def test_an_exact_field_is_not_folded_and_changes_no_id(counter):
    class Before(Effect, name="line"):
        token: Identity[str]
        order_id: Identity[str]

    counter.deploy(counter.till, Line)
    asked = [("aB", "o"), ("Ab", "o"), ("o", "aB"), ("aB", "O")]
    told = [await ask(counter, Line(token=token, order_id=order)) for token, order in asked]
    assert [each.hold for each in told] == [None, None, None, "lookalike"]
    assert (
        told[0].effect_id == intent_of(Before(token="aB", order_id="o"), "acme").subject.effect_id
    )
    with pytest.raises(ConfigError, match="both exact and caseless"):

        class Both(Effect, name="both"):
            key: Identity[Exact | Caseless]


async def test_only_its_own_scope_counts(counter):
    told = [await ask(counter, Refund(order_id="A"), scope) for scope in ("acme", "zeta", "ACME")]
    assert [each.hold for each in told] == [None, None, "lookalike"]


async def test_of_fifty_racing_spellings_one_is_sent(ledger_url):
    till = Till(probes=False)
    engines = [Engine(Ledger(ledger_url), Routes({Refund: till})) for _ in range(3)]
    await engines[0].open()
    for letters in ("abcdef", "ghijkl", "mnopqr"):
        spellings = [
            "".join(it.upper() if n >> at & 1 else it for at, it in enumerate(letters))
            for n in range(50)
        ]
        told = await asyncio.gather(
            *(
                engines[n % 3].perform(intent_of(Refund(order_id=it), "acme"), Caller(it))
                for n, it in enumerate(spellings)
            )
        )
        assert sorted(it.outcome.hold or "" for it in told) == ["", *["lookalike"] * 49]
    assert len(till.made) == 3
    for engine in engines:
        await engine.close()


class Renamed(Effect, name="refund.v2"):
    order_id: Identity[str]


class Narrower(Effect, name="refund.narrower"):
    order_id: Identity[str]
    return_id: Identity[str]


class Respelt(Effect, name="refund.respelt"):
    order: Identity[str]


class Moved(Effect, name="refund.moved"):
    return_id: Identity[str]
    order_id: str


def serve(counter, model, scope=None):
    declared = type_of(model)
    served = {"activity pay": [Alias(declared.name, scope, declared.identity)]}
    note_names(counter.database, "queue", served)
    counter.deploy(counter.till, model)


def effect_of(model, order):
    fields = {"order_id": order, "order": order, "return_id": f"return of {order}"}
    return model(**{it: fields[it] for it in type_of(model).required})


@pytest.mark.parametrize(
    "models",
    [
        (Refund, Renamed),
        (Refund, Narrower),
        (Narrower, Refund),
        (Refund, Respelt),
        (Refund, Moved),
        (Refund, Respelt, Renamed),
    ],
    ids=lambda models: " to ".join(it.__name__ for it in models),
)
async def test_a_renamed_type_knows_the_effects_of_its_old_name(counter, models):
    serve(counter, models[0])
    old = await ask(counter, effect_of(models[0], "1"))
    for model in models[1:]:
        serve(counter, model)
    held = await ask(counter, effect_of(models[-1], "1"))
    assert (held.hold, old.effect_id[:12] in held.message) == ("lookalike", True)
    assert (await ask(counter, effect_of(models[-1], "1"), "zeta")).kind == "committed"
    assert (await ask(counter, effect_of(models[-1], "2"))).kind == "committed"

    counter.deploy(counter.till, models[0])  # A worker that has not been replaced yet.
    if models[-1] is not Moved:  # Its request lacks the field that the new type goes by.
        assert (await ask(counter, effect_of(models[0], "2"))).hold == "lookalike"


async def test_an_old_and_a_new_name_race_without_deadlock(ledger_url):
    till, models = Till(probes=False, concurrency=100), (Refund, Narrower)
    engines = [Engine(Ledger(ledger_url), Routes({model: till})) for model in models]
    for engine, declared in zip(engines, map(type_of, models), strict=True):
        await engine.open()
        served = {"activity pay": [Alias(declared.name, None, declared.identity)]}
        await engine.ledger.run(note_names, "queue", served)
    for orders in (range(first, first + 4) for first in range(0, 40, 4)):
        await asyncio.gather(
            *(
                engine.perform(intent_of(effect_of(model, str(order)), "acme"), FIRST)
                for engine, model, step in zip(engines, models, (1, -1), strict=True)
                for order in orders[::step]
            )
        )
    assert len(till.made) == 40
    for engine in engines:
        await engine.close()


async def test_a_new_scope_is_a_new_name(counter):
    serve(counter, Refund, "acme")
    await ask(counter, Refund(order_id="1"), "acme")
    serve(counter, Refund, "acme/prod")
    assert (await ask(counter, Refund(order_id="1"), "acme/prod")).hold == "lookalike"
    assert (await ask(counter, Refund(order_id="1"), "zeta")).kind == "committed"


async def test_types_that_are_served_together_are_not_aliases(counter):
    first, second = (Alias(it.name, None, it.identity) for it in map(type_of, (Refund, Renamed)))
    for served in ([first], [first, second], [second]):
        note_names(counter.database, "queue", {"destination till": served})
    await ask(counter, Refund(order_id="1"))
    counter.deploy(counter.till, Renamed)
    assert (await ask(counter, Renamed(order_id="1"))).kind == "committed"


async def test_what_is_open_under_the_old_name_is_listed_until_a_worker_serves_it(sqlite_url):
    till, intent = Till(probes=False), intent_of(Refund(order_id="1"), "acme")
    old, new = (Onceward(sqlite_url, {model: till}) for model in (Refund, Renamed))
    await old.open_for("queue")
    await old.engine.accept(intent, FIRST)
    await new.open_for("queue")
    assert (await new.engine.ledger.history(intent.subject.effect_id)).record.attention == "renamed"
    told = await old.engine.resume(intent.subject.effect_id, "refund.create")
    assert (told.outcome.kind, len(till.made)) == ("committed", 1)
    for plugin in (old, new):
        await plugin.engine.close()
