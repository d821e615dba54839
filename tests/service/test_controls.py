"""An order on a misspelt name would stop nothing."""

import re

import pytest

from onceward.activities.engine import Engine
from onceward.activities.routes import Routes
from onceward.core.errors import ActionRefused, InvalidEffect
from onceward.core.model.callers import Caller
from onceward.core.model.controls import ControlKind, Target
from onceward.core.model.effects import intent_of
from onceward.core.model.principals import Principal
from onceward.core.protocol.operator_actions import Verb
from onceward.destinations.function import FunctionDestination
from onceward.ledger import Ledger, pruning, search
from onceward.operations import bulk
from onceward.operations.operator import Operator
from tests.service.test_token_edges import client, no_temporal
from tests.support.command import onceward
from tests.support.pad import ANA, Refund


async def send(effect, reference):
    return reference


def engine_on(ledger, destination):
    return Engine(ledger, Routes({Refund: FunctionDestination(destination, send, probe=None)}))


@pytest.fixture
async def operator(ledger_url):
    """A worker has declared `hook`, and has had no effect."""
    async with Ledger(ledger_url) as ledger:
        await engine_on(ledger, "hook").open()
        yield Operator(ledger, no_temporal, "queue")


async def paid(operator, scope, destination="hook"):
    intent = intent_of(Refund(order_id="1"), scope)
    await engine_on(operator.ledger, destination).perform(intent, Caller("first"))
    return intent.subject.effect_id


async def prune_all(ledger):
    found = await ledger.read(search.find, search.Filter(), oldest_first=True)
    assert await ledger.run(pruning.prune, dict(enumerate(found.records, 1))) == len(found.records)


@pytest.mark.parametrize("order", [ControlKind.PAUSE, ControlKind.BLOCK])
async def test_a_misspelt_name_is_refused_with_the_right_one(operator, order):
    await paid(operator, "acme/prod")
    await paid(operator, "zenith")
    for target, wrong, right in [
        (Target.DESTINATION, "hok", "hook"),
        (Target.DESTINATION, "HOOK", "hook"),
        (Target.TYPE, "refund", "refund.create"),
        (Target.SCOPE, "acme/prd", "acme/prod"),
        (Target.SCOPE, "acme", "acme/prod"),
    ]:
        with pytest.raises(InvalidEffect, match=rf"Did you mean {right}\?.*--unseen"):
            await operator.place(order, target, wrong, ANA)
        assert await operator.controls_in_force() == []
        await operator.place(order, target, right, ANA)
        await operator.lift(order, target, right, ANA)
    await operator.place(order, Target.SCOPE, "acme/staging", ANA)
    with pytest.raises(InvalidEffect, match="no wildcard"):
        await operator.place(order, Target.SCOPE, "acme/*", ANA)


async def test_a_name_that_only_pruned_effects_have_is_known(operator):
    await paid(operator, "old/scope", "retired")
    await prune_all(operator.ledger)
    for target, name in ((Target.SCOPE, "old/scope"), (Target.DESTINATION, "retired")):
        await operator.place(ControlKind.PAUSE, target, name, ANA)
        with pytest.raises(InvalidEffect, match=f"Did you mean {name}"):
            await operator.place(ControlKind.PAUSE, target, name[:-1], ANA)


async def test_a_file_reaches_the_pruned_effects_that_a_dry_run_shows(operator):
    await operator.cancel_identity("refund.create", "acme", {"order_id": "1"}, ANA)
    await prune_all(operator.ledger)
    [shown] = (await bulk.plan(operator, search.Filter(), Verb.REOPEN)).records
    only = {shown.effect_id: shown.version}
    assert (await bulk.plan(operator, search.Filter(), Verb.REOPEN, only)).records == [shown]
    assert not (await bulk.plan(operator, search.Filter(scope="other"), Verb.REOPEN, only)).records


async def test_near_names_stay_within_a_tokens_limits(operator):
    await paid(operator, "acme/prod")
    await paid(operator, "acne/prod")
    limited = operator.acting_as(Principal("ana", operator=True, scopes=("acme/*",)))
    with pytest.raises(InvalidEffect, match=r"Did you mean acme/prod\?"):
        await limited.place(ControlKind.PAUSE, Target.SCOPE, "acme/prd", ANA)


async def test_lifting_what_is_not_in_force_names_what_is(operator):
    await operator.place(ControlKind.PAUSE, Target.DESTINATION, "hook", ANA)
    for target, name in ((Target.DESTINATION, "hok"), (Target.ALL, "")):
        with pytest.raises(ActionRefused, match="In force: pause on destination hook"):
            await operator.lift(ControlKind.PAUSE, target, name, ANA)


async def test_the_command(operator, ledger_url, tmp_path):
    def pause(name, *more, status=0):
        words = ("--destination", name, "--reason", "incident", "--ledger", ledger_url, *more)
        return onceward("pause", *words, cwd=tmp_path, status=status)

    (tmp_path / "onceward.toml").write_text('[destinations.mail]\nurl = "${UNSET}"\n')
    refusal = pause("hok", status=2).stderr
    assert refusal.startswith("onceward: --destination: the ledger has never heard")
    assert "Did you mean hook?" in refusal
    pause("mail")
    pause("later", "--unseen")
    assert {each.name for each in await operator.controls_in_force()} == {"mail", "later"}


async def test_the_api_and_the_console(operator, tmp_path):
    aimed = {"target": "destination", "name": "hok", "reason": "incident", "by": "ana"}
    async with client(operator, tmp_path) as http:
        http.headers["Authorization"] = "Bearer operator"
        await http.post("/console/sign-in", data={"token": "operator", "name": "ana"})
        csrf = re.findall(r'name="csrf" value="(\w+)"', (await http.get("/console/effects")).text)
        form = aimed | {"csrf": csrf[0]}
        for reply in (
            await http.post("/v1/controls/block", json=aimed),
            await http.post("/console/pause", data=form),
        ):
            assert (reply.status_code, "Did you mean hook?" in reply.text) == (422, True)
        assert await operator.controls_in_force() == []
        await http.post("/v1/controls/block", json=aimed | {"unseen": True})
        await http.post("/console/pause", data=form | {"unseen": "1"})
    assert {each.kind for each in await operator.controls_in_force()} == {
        ControlKind.BLOCK,
        ControlKind.PAUSE,
    }


async def test_the_consoles_dry_run_shows_all_that_it_would_send(operator, tmp_path):
    for number in range(60):
        await operator.cancel_identity("refund.create", "acme", {"order_id": f"N-{number}"}, ANA)
    async with client(operator, tmp_path) as http:
        await http.post("/console/sign-in", data={"token": "operator", "name": "ana"})
        csrf = re.findall(r'name="csrf" value="(\w+)"', (await http.get("/console/effects")).text)
        form = {"csrf": csrf[0], "verb": "reopen", "rows": "all"}
        page = await http.post("/console/bulk", data=form, follow_redirects=True)
    assert len(set(re.findall(r"N-\d+", page.text))) == 60
