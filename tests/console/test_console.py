"""The console of a real service, in a real browser."""

import os
import re
import shutil

import httpx
import pytest
from playwright.async_api import async_playwright, expect

from onceward.local.processes import free_port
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


async def decide(page, action):
    await page.locator("summary", has_text=action).click()
    form = page.locator("details[open]")
    await form.get_by_label("Reason").fill("seen in the dashboard")
    await form.get_by_role("button").click()


async def test_from_a_page_to_a_settled_effect(service, page):
    first, stale = await parked(service, "ORD-123"), await parked(service, "ORD-124")
    await parked(service, "ORD-125")
    await service.accepted("approved", "ORD-200", note=NASTY, rationale=NASTY)
    workflow, _ = await service.pending_activity(first)

    await page.goto(service.url)
    await page.get_by_label("Your name").fill("Night shift")
    await page.get_by_label("Operator token").fill(OPERATOR_TOKEN)
    await page.keyboard.press("Enter")
    await expect(page.locator("h1")).to_have_text("4 effects need a person")

    await page.get_by_label("Find an effect").fill(" ORD-123 ")
    await page.keyboard.press("Enter")
    await expect(page.locator("tbody tr")).to_have_count(1)
    await page.get_by_role("link", name="ORD-123").click()
    offered = ["Mark done", "Allow one resend", "Abandon", "Cancel"]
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
    await page.get_by_label("For every effect that matches").select_option("mark-done")
    await page.get_by_role("button", name="Dry run").click()
    await page.get_by_label("Reason").fill("all there")
    assert (await service.effect(stale))["state"] == "AMBIGUOUS"
    await page.get_by_role("button", name="Apply to 2").click()
    await expect(page.get_by_role("status")).to_contain_text(re.compile(r"Finished\.\s+2 done"))

    await page.get_by_role("link", name="Overview").click()
    await decide(page, "Pause sends")
    await expect(page.locator(".order")).to_contain_text("Pause on everything")
    assert (await service.post("blind", "ORD-300", wait=0)).json()["hold"] == "paused"
    assert len(await service.reference.committed()) == 4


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
