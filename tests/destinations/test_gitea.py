import asyncio
import json
import time

import pytest

from onceward import Absent, GiteaComments, GiteaIssues, Indeterminate, Match, Present, Rejected
from onceward.contrast import b5
from onceward.contrast.demos import seat
from onceward.contrast.stage import staged
from onceward.core.model.answers import NotSent
from onceward.testing.proxy import Action, Fault, FaultProxy
from tests.destinations.forges import Gitea, Remark, Report, outbound, routes
from tests.support.service import serving


@pytest.fixture(scope="module")
def gitea():
    server = asyncio.run(Gitea().start())
    yield server
    asyncio.run(server.remove())


@pytest.fixture
def repository(gitea):
    return gitea.new_repository()


@pytest.fixture
async def connect(gitea, repository):
    made = []

    def build(kind=GiteaIssues, repository=repository, token=gitea.token):
        made.append(kind("gitea", repository, url=gitea.url, token=token))
        return made[-1]

    yield build
    for destination in made:
        await destination.close()


def only(answer):
    return Present((Match(answer.id, answer.result),))


@pytest.mark.slow
async def test_a_lost_reply_and_a_kill_leave_one_issue_against_two(
    gitea, tmp_path, temporal_address
):
    repositories = {arm: gitea.new_repository() for arm in (seat.ONCEWARD, seat.B5)}

    async def count(arm):
        return gitea.count(repositories[arm])

    path = f"/api/v1/repos/{repositories[seat.B5]}/issues"
    target = seat.Target(
        gitea.url,
        routes,
        Report(incident="7"),
        Report(incident="7", title="The disk has filled up"),
        b5.Operation("issue.create:7", path, json.dumps({"title": "Disk full"})),
        count,
        gitea.headers,
        {"repository": repositories[seat.ONCEWARD], "token": gitea.token},
    )
    async with staged(tmp_path, address=temporal_address) as stage:
        summary = await seat.run(stage, target)
    assert (await count(seat.ONCEWARD), await count(seat.B5)) == (1, 2)
    assert summary[seat.ONCEWARD]["duplicate_rejected"]


@pytest.mark.slow
async def test_the_probe_finds_its_issue_among_200_open_or_closed(gitea, repository, connect):
    issues, path = connect(), f"/repos/{repository}/issues"
    made = await issues.send(outbound())
    assert made.result.keys() == {"id", "number", "url"}
    for number in range(200):
        gitea.call("POST", path, title="Other", body=f"<!-- onceward:ow_ours_{number} -->")
    assert gitea.count(repository) == 201
    assert await issues.probe(outbound()) == only(made)
    gitea.call("PATCH", f"{path}/1", state="closed")
    assert await issues.probe(outbound(since=time.time())) == only(made)
    assert await issues.probe(outbound(reference="ow_never")) == Absent()


async def test_ids_differ_between_repositories(gitea, connect):
    made = [await connect(repository=gitea.new_repository()).send(outbound()) for _ in range(2)]
    assert [each.result["number"] for each in made] == [1, 1]
    assert made[0].id != made[1].id


async def test_a_list_that_falls_short_of_its_count_is_not_absence(gitea, repository):
    short = Fault(Action.REFUSE, "GET", status=200, headers=(("X-Total-Count", "1"),), body=b"[]")
    async with FaultProxy(gitea.url, [short]) as proxy:
        issues = GiteaIssues("gitea", repository, url=proxy.url, token=gitea.token, author="bot")
        assert isinstance(await issues.probe(outbound()), Indeterminate)
        assert await issues.probe(outbound()) == Absent()
        await issues.close()


async def test_text_can_neither_forge_nor_hide_a_stamp(connect):
    issues, forged = connect(), "<!-- onceward:ow_victim -->"
    report = Report(incident="1", title=forged + "x" * 300, body=f"{forged}\n```\n<!--")
    made = await issues.send(outbound(report))
    assert await issues.probe(outbound()) == only(made)
    assert await issues.probe(outbound(reference="ow_victim")) == Absent()


async def test_a_strangers_stamp_is_never_adopted(gitea, connect):
    issues = connect()
    await connect(token=gitea.strangers_token).send(outbound())
    assert "bot did not write" in (await issues.probe(outbound())).reason
    made = await issues.send(outbound())
    assert await issues.probe(outbound()) == only(made)


async def test_comments_are_found_with_every_copy(connect):
    await connect().send(outbound())
    comments, remark = connect(GiteaComments), outbound(Remark(issue="1"))
    assert await comments.probe(remark) == Absent()
    made = [await comments.send(remark) for _ in range(2)]
    assert [each.id for each in (await comments.probe(remark)).matches] == [m.id for m in made]
    for bad in (Remark(issue="99"), Remark(issue="1/labels"), Remark(issue="1", body=" ")):
        assert isinstance(await comments.send(outbound(bad)), Rejected)


async def test_refusals_give_the_servers_reason(gitea, repository, connect):
    token = "0123456789" * 4
    for issues, status in ((connect(token=token), 401), (connect(repository="bot/none"), 404)):
        answer, sighting = await issues.send(outbound()), await issues.probe(outbound())
        assert isinstance(answer, NotSent)
        assert answer.reason.startswith(f"HTTP {status}: ")
        assert isinstance(sighting, Indeterminate)
        assert token not in answer.reason + sighting.reason
    assert isinstance(await connect().send(outbound(Report(incident="1", title=""))), Rejected)
    assert gitea.count(repository) == 0
    gitea.call("PATCH", f"/repos/{repository}", name="renamed")
    assert "moved" in (await connect().send(outbound())).reason
    assert gitea.count("bot/renamed") == 0


async def test_its_signed_webhook_settles_a_lost_reply_with_no_probe(
    gitea, repository, tmp_path, reference, temporal_address
):
    async with FaultProxy(gitea.url, [Fault(Action.LOSE_REPLY)]) as proxy:
        more = f"""
[effects.issue]
destination = "tracker"
fields = {{ order_id = "string", amount = "decimal", note = "string?" }}
identity = ["order_id"]

[destinations.tracker]
kind = "http"
url = "{proxy.url}/api/v1/repos/{repository}/issues"
headers = {{ Authorization = "token {gitea.token}" }}
body = {{ title = "Order {{order_id}}", body = "Filed as {{reference}}." }}

[destinations.tracker.webhook]
signature = "hmac-sha256"
header = "X-Gitea-Signature"
secret = "shared-with-gitea"
reference_field = "issue.body"
"""
        async with serving(tmp_path, reference, temporal_address, more=more) as service:
            url = f"{service.url}/v1/webhooks/tracker"
            config = {"url": url, "content_type": "json", "secret": "shared-with-gitea"}
            hook = {"type": "gitea", "config": config, "events": ["issues"], "active": True}
            gitea.call("POST", f"/repos/{repository}/hooks", **hook)
            told = (await service.post("issue", "9410")).json()
        [issue] = gitea.call("GET", f"/repos/{repository}/issues").json()
        assert (told["outcome"], told["destination_id"]) == ("committed", str(issue["id"]))
        assert [each.fault.action for each in proxy.sends()] == [Action.LOSE_REPLY]
