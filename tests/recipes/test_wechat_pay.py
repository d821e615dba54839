"""The WeChat Pay recipe, against an imitation that checks each request's signature."""

import hashlib
import hmac
import sys
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest
import trustme
from aiohttp import web

from onceward.testing.proxy import Action, Fault
from tests.recipes.faults import Keyed
from tests.recipes.rig import Provider, rig_for
from tests.recipes.serving import ids_of, serving

# The key of the worked example in WeChat Pay's documentation.
KEY = "192006250b4c09247ec02edce69f6a2d"


def sign(fields):
    text = "".join(f"{name}={fields[name]}&" for name in sorted(fields) if fields[name])
    return hmac.digest(KEY.encode(), f"{text}key={KEY}".encode(), hashlib.sha256).hex().upper()


def xml(**fields):
    inner = "".join(f"<{name}><![CDATA[{it}]]></{name}>" for name, it in fields.items())
    return f"<xml>{inner}</xml>".encode()


def signed(result_code="SUCCESS", **fields):
    fields |= {"return_code": "SUCCESS", "result_code": result_code, "device_info": ""}
    return xml(**fields, sign=sign(fields))


def refusal(code):
    return signed("FAIL", err_code=code, err_code_des="退款请求失败")


@pytest.fixture
def wechat():
    return SimpleNamespace(refunds={}, code=None)


@pytest.fixture
async def provider(wechat, tmp_path):
    def checked(answer):
        async def handle(request):
            asked = {it.tag: it.text for it in ElementTree.fromstring(await request.read())}
            if asked.pop("sign") != sign(asked):
                return web.Response(body=xml(return_code="FAIL", return_msg="签名错误"))
            assert (asked["mch_id"], asked["sign_type"]) == ("10000100", "HMAC-SHA256")
            return web.Response(body=answer(asked["out_refund_no"]))

        return handle

    def refund(number):
        if wechat.code:
            return refusal(wechat.code)
        new = {"id": f"5000{len(wechat.refunds)}", "status": "PROCESSING"}
        return signed(out_refund_no=number, refund_id=wechat.refunds.setdefault(number, new)["id"])

    def query(number):
        if not (it := wechat.refunds.get(number)):
            return refusal("REFUNDNOTEXIST")
        return signed(out_refund_no_0=number, refund_id_0=it["id"], refund_status_0=it["status"])

    certificate = tmp_path / "merchant.pem"
    trustme.CA().issue_cert("merchant.test").private_key_and_cert_chain_pem.write_to_path(
        certificate
    )
    env = {"WECHAT_APP_ID": "wx1", "WECHAT_MERCHANT_ID": "10000100", "WECHAT_API_KEY": KEY}
    paid = {"transaction_id": "<42 & 退>", "total_fee": 500, "refund_fee": 100}
    async with serving(
        web.post("/secapi/pay/refund", checked(refund)),
        web.post("/pay/refundquery", checked(query)),
    ) as url:
        yield Provider(
            "wechat_pay",
            url,
            {**env, "WECHAT_URL": "{url}", "WECHAT_CERT": str(certificate)},
            "/secapi/",
            lambda name: {"return_id": name, **paid},
            ids_of(wechat.refunds.values()),
        )


class TestWeChatPay(Keyed):
    async def test_it_signs_the_documented_example(self, rig):
        fields = {"appid": "wxd930ea5d5a258f4f", "mch_id": "10000100", "device_info": "1000"}
        fields |= {"body": "test", "nonce_str": "ibuaiVcKdpRxkhJA"}
        wanted = "6A9AE1657590FD6257D693A078E1C3E4BB6BA4DC30B23E0EE2496E54170DACD6"
        assert sys.modules["wechat_pay"].signature(fields, KEY) == sign(fields) == wanted

    async def test_a_refusal_in_a_200_fails(self, rig, wechat):
        wechat.code = "TRADE_OVERDUE"
        await rig.fails()

    async def test_a_low_balance_is_waited_out(self, rig, wechat):
        wechat.code = "NOTENOUGH"
        await rig.waits()
        wechat.code = None
        await rig.then_happens_once()

    @pytest.mark.parametrize(
        "body",
        [
            refusal("SYSTEMERROR"),
            refusal("TRADE_OVERDUE")[:-10],
            refusal("SYSTEMERROR").replace(b"SYSTEMERROR", b"TRADE_OVERDUE"),
            signed(out_refund_no="another", refund_id="9"),
        ],
        ids=["system error", "cut short", "altered", "for another refund"],
    )
    async def test_a_reply_that_proves_nothing_leaves_one_refund(self, rig, body):
        rig.fault(Action.MISREPORT, status=200, body=body)
        await rig.happens_once()

    async def test_an_oversized_reply_is_not_believed(self, rig):
        rig.fault(Action.MISREPORT, status=200, body=refusal("TRADE_OVERDUE") + b" " * 2**21)
        await rig.happens_once()

    async def test_a_replay_is_answered_with_the_first_refund(self, rig):
        rig.fault(Action.LOSE_REPLY)
        rig.proxy.add(Fault(Action.DROP, marker="/refundquery", times=1000))
        await rig.happens_once()
        assert len(rig.sends) == 2

    async def test_a_wrong_key_refunds_nothing_and_is_not_quoted(self, provider, tmp_path):
        async with rig_for(provider, tmp_path, WECHAT_API_KEY="wrong-key") as rig:
            outcome, made = await rig.run(patience=0)
            assert (outcome.kind, made) == ("unknown", [])
            assert "wrong-key" not in repr(await rig.engine.ledger.history(outcome.effect_id))

    async def test_a_refund_is_followed(self, rig, wechat):
        for status, check in ("SUCCESS", rig.has_succeeded), ("REFUNDCLOSE", rig.has_failed_later):
            await rig.happens_once()
            [*wechat.refunds.values()][-1]["status"] = status
            await check()
