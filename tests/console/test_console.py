"""The console of a real service, in a real browser."""

import os
import re
import shutil

import httpx
import pytest
from playwright.async_api import async_playwright, expect

from onceward.core.protocol.operator_actions import Verb
from onceward.local.processes import free_port
from onceward.service.console.actions import DONE
from onceward.testing.proxy import Action, Fault
from tests.support.service import OPERATOR_TOKEN, TOKEN, serving
from tests.support.waiting import eventually

NASTY = "<script>document.title='run'</script><b>bold</b>\x1b[31m\u202e=1+1"


@pytest.fixture
async def service(tmp_path, reference, temporal_address):
    async with serving(tmp_path, reference, temporal_address) as running:
        yield running


@pytest.fixture
async def page():
    chromium = shutil.which("chromium")
    if chromium is None and not os.environ.get("CI"):
        pytest.skip("Chromium is not installed")
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=chromium)
        expect.set_options(timeout=30_000)
        yield await browser.new_page()
        await browser.close()


async def parked(service, order):
    service.proxy.add(Fault(Action.LOSE_REPLY, marker=order))
    effect_id = await service.accepted("blind", order)
    await service.until(effect_id, hold="parked")
    return effect_id


async def sign_in(service, page):
    await page.goto(service.url)
    await page.get_by_label("Your name").fill("Night shift")
    await page.get_by_label("Operator token").fill(OPERATOR_TOKEN)
    await page.keyboard.press("Enter")
    await expect(page.get_by_role("button", name="Sign out")).to_be_visible()


async def decide(page, action):
    await page.locator("summary", has_text=action).click()
    form = page.locator("details[open]")
    await form.get_by_label("Reason").fill("seen in the dashboard")
    await form.get_by_role("button").click()


@pytest.mark.slow
async def test_from_a_page_to_a_settled_effect(service, page):
    first, stale = await parked(service, "ORD-123"), await parked(service, "ORD-124")
    await parked(service, "ORD-125")
    await service.accepted("approved", "ORD-200", note=NASTY, rationale=NASTY)
    workflow, _ = await service.pending_activity(first)

    await sign_in(service, page)
    await expect(page.locator("h1")).to_have_text("4 effects need a person")
    await expect(page.locator(".links", has_text="Needs approval")).to_have_count(1)

    await page.get_by_label("Find an effect").fill(" ORD-123 ")
    await page.keyboard.press("Enter")
    await expect(page.locator("tbody tr")).to_have_count(1)
    await page.get_by_role("link", name="ORD-123").click()
    offered = ["Mark done", "Allow one resend", "Abandon"]
    await expect(page.locator("summary")).to_have_text(offered)
    await decide(page, "Mark done")
    await workflow.result()
    assert (await service.effect(first))["events"][-1]["signature"]["by"] == "Night shift"

    await page.get_by_role("link", name="Approvals").click()
    await expect(page.locator("article")).to_contain_text(r"<b>bold</b>\x1b[31m\u202e=1+1")
    assert await page.locator("main b, script").count() == 0
    await page.get_by_label("Reason").fill("within policy")
    await page.get_by_role("button", name="Approve").click()
    await eventually(lambda: service.made("ORD-200"))

    await page.goto(f"{service.url}/console/effects/{stale}")
    await service.act(stale, "cancel")
    await decide(page, "Allow one resend")
    await expect(page.get_by_role("alert")).to_contain_text("The effect has changed")

    await page.goto(f"{service.url}/console/effects?attention=parked")
    await page.get_by_role("combobox", name="Action").select_option("mark-done")
    await page.get_by_role("button", name="Dry run for all").click()
    await page.get_by_label("Reason").fill("all there")
    assert (await service.effect(stale))["state"] == "AMBIGUOUS"
    await page.get_by_role("button", name="Apply to 2").click()
    await expect(page.get_by_role("status")).to_contain_text(re.compile(r"Finished\.\s+2 done"))

    await page.get_by_role("link", name="Overview").click()
    await decide(page, "Pause sends")
    await expect(page.locator(".order")).to_contain_text("Pause on everything")
    assert (await service.post("blind", "ORD-300", wait=0)).json()["hold"] == "paused"
    assert len(await service.reference.committed()) == 4


@pytest.mark.slow
async def test_enter_in_a_field_decides_nothing(service, page):
    waiting, doubt = await service.accepted("approved", "ORD-1"), await parked(service, "ORD-2")
    ended, done = await service.accepted("approved", "ORD-3"), await service.post("blind", "ORD-4")
    await service.act(ended, "cancel")
    await service.control("pause", target="scope", name="other")
    await sign_in(service, page)
    await page.goto(f"{service.url}/console/effects?attention=parked")
    await page.get_by_role("combobox", name="Action").select_option("resend")
    await page.get_by_role("button", name="Dry run for all").click()
    await page.wait_for_url("**/bulk/*")
    effects = (waiting, doubt, ended, done.json()["effect_id"])
    paths = [page.url.partition("/console")[2], "/", "/approvals"]

    tried = set()
    for path in [*paths, *(f"/effects/{each}" for each in effects)]:
        await page.goto(f"{service.url}/console{path}")
        # The event is raised during the key press, so there is no request to wait for.
        await page.evaluate(
            "sent = []; addEventListener('submit', e => {"
            " sent.push(e.target.action); e.preventDefault() })"
        )
        for form in await page.locator("main form[method=post]").all():
            await form.evaluate("form => form.closest('details')?.setAttribute('open', '')")
            await form.get_by_label("Reason").fill("no, this is fraud")
            for field in await form.locator("input:visible").all():
                await field.press("Enter")
            assert await page.evaluate("sent") == []
            await form.get_by_role("button").first.press("Enter")
            [action] = await page.evaluate("sent.splice(0)")
            tried.add("bulk" if "/bulk/" in action else action.rpartition("/")[2])
    assert tried >= {"approve", "resend", "reopen", "mark-done", "pause", "bulk"}
    assert [await service.made(f"ORD-{n}") for n in (1, 2, 3)] == [0, 1, 0]


@pytest.mark.slow
async def test_a_dry_run_is_held_to_the_rows_that_were_ticked(service, page):
    ids = [await parked(service, f"ORD-100{n}") for n in range(3)]
    await sign_in(service, page)
    await page.goto(f"{service.url}/console/effects?q=ord-1001")
    await page.get_by_role("link", name="ORD-1001").click()
    row = page.locator("tbody tr")
    await expect(page.locator("table")).to_have_css("border-collapse", "collapse")
    await expect(row).to_contain_text(re.compile(rf"ow_{ids[1][:32]}\s+amount 180"))
    await page.goto(f"{service.url}/console/effects?until=2020-01-01")
    await expect(row).to_have_count(0)
    await page.get_by_label("First seen before").fill("2999-01-01T00:00")
    await page.get_by_role("button", name="Search").click()
    await page.get_by_role("button", name="those ticked").click()
    await expect(page.get_by_role("alert")).to_contain_text("No effect is ticked")

    await page.go_back()
    await page.get_by_role("link", name="Tick this page").click()
    await page.get_by_label("Tick ORD-1002").uncheck()
    await page.get_by_role("combobox", name="Action").select_option("mark-done")
    await service.act(ids[0], "cancel")
    await page.get_by_role("button", name="those ticked").click()
    await expect(page.locator("h1")).to_have_text("Mark done: 1 of 2 ticked")
    await page.get_by_label("Reason").fill("seen")
    await page.get_by_role("button", name="Apply to 1").click()
    await service.until(ids[1], state="SETTLED_COMMITTED")
    assert [(await service.effect(it))["state"] for it in ids[::2]] == ["AMBIGUOUS"] * 2


@pytest.mark.slow
async def test_a_bulk_approval_shows_all_that_it_approves(service, page):
    for n in range(52):
        last = await service.accepted("approved", f"ORD-{n}", note=f"{'x' * 200}{NASTY}")
    await service.until(last, hold="approval")
    await sign_in(service, page)
    await page.goto(f"{service.url}/console/effects")
    await page.get_by_role("combobox", name="Action").select_option("approve")
    await page.get_by_role("button", name="Dry run for all").click()
    await expect(page.locator("tbody tr", has_text=r"\u202e=1+1")).to_have_count(52)
    assert await page.locator("main b, script").count() == 0


@pytest.mark.slow
async def test_a_banner_says_once_what_was_done_and_to_which_effect(service, page):
    assert DONE.keys() == set(Verb)
    await service.accepted("approved", "<b>é{0};</b>")
    doubt = await parked(service, "ORD-2")
    await sign_in(service, page)
    await page.goto(f"{service.url}/console/approvals?done=Approved+everything")
    assert await page.get_by_role("status").count() == 0
    await page.get_by_label("Reason").fill("within policy")
    await page.get_by_role("button", name="Approve").click()
    said = "Approved <b>é{0};</b> (approved in acme/prod)."
    await expect(page.get_by_role("status")).to_have_text(said)

    await service.control("pause")
    await service.act(doubt, "resend")
    await page.goto(f"{service.url}/console/effects/{doubt}")
    assert await page.get_by_role("status").count() == 0
    await expect(page.get_by_label("Actions")).to_contain_text("a cancel does not undo that")
    await decide(page, "Cancel")
    await expect(page.locator(".warn[role=status]")).to_contain_text("Too late to cancel ORD-2")


async def test_nothing_is_done_without_a_session_and_its_token(tmp_path, reference):
    # Nothing listens on Temporal's port here.
    async with (
        serving(tmp_path, reference, f"127.0.0.1:{free_port()}", tidy=False) as service,
        httpx.AsyncClient(base_url=f"{service.url}/console") as browser,
    ):
        effect_id = await service.accepted("approved", "ORD-1")
        path = f"/effects/{effect_id}/approve"
        form = {"reason": "r", "version": (await service.effect(effect_id))["version"]}
        for page in ("/", "/effects", "/approvals", f"/effects/{effect_id}", "/export", "/bulk/1"):
            refused = await browser.get(page, headers={"Cookie": "onceward_session=9.9.41.00"})
            assert (refused.status_code, "ORD-1" in refused.text) == (401, False)
        assert (await browser.post(path, data=form)).status_code == 401
        assert (
            await browser.post("/sign-in", data={"name": "n", "token": TOKEN})
        ).status_code == 401

        elsewhere = {"name": "n", "token": OPERATOR_TOKEN, "wanted": "//elsewhere.test/"}
        entered = await browser.post("/sign-in", data=elsewhere)
        assert (entered.headers["location"], "HttpOnly" in entered.headers["set-cookie"]) == (
            "/console/",
            True,
        )
        for wrong in ({}, {"csrf": "guess"}):
            assert (await browser.post(path, data={**form, **wrong})).status_code == 403
        assert (await service.effect(effect_id))["hold"] == "approval"

        shown = await browser.get("/approvals")
        assert "default-src 'none'" in shown.headers["content-security-policy"]
        csrf = re.search(r'name="csrf" value="(\w+)"', shown.text)[1]
        assert (await browser.post(path, data={**form, "csrf": csrf})).status_code == 303
        assert (await service.effect(effect_id))["events"][-1]["kind"] == "approved"
        for odd in ("?state=nope", "?after=x", "?q=%00%ED%A0%80", "/zz", "?after=" + "9" * 30):
            assert (await browser.get(f"/effects{odd}")).status_code in (200, 404, 422)


async def test_a_page_never_rules_out_a_send_that_a_restore_may_have_forgotten(service):
    await service.control("declare-restore")
    effect_id = await service.accepted("blind", "ORD-1")
    await service.until(effect_id, hold="release")
    async with httpx.AsyncClient(base_url=f"{service.url}/console") as browser:
        await browser.post("/sign-in", data={"name": "n", "token": OPERATOR_TOKEN})
        assert "It may have happened." in (await browser.get(f"/effects/{effect_id}")).text
        await service.act(effect_id, "cancel")
        assert "send may have happened" in (await browser.get(f"/effects/{effect_id}")).text
