"""Refund a WeChat Pay payment, through API v2. Shows XML that is signed in both directions.

Tested against an imitation only: run `onceward verify` with a small payment first.
It needs `pip install httpx2`.

WECHAT_URL   https://api.mch.weixin.qq.com
WECHAT_CERT  a PEM file with the merchant's API certificate and its private key
WECHAT_APP_ID, WECHAT_MERCHANT_ID, WECHAT_API_KEY
"""

import hmac
import os
import secrets
from xml.etree import ElementTree

import httpx2

from onceward import (
    Ambiguous,
    Effect,
    FunctionDestination,
    Identity,
    Indeterminate,
    NotSent,
    Progress,
    Rejected,
    current,
)

URL, KEY = os.environ["WECHAT_URL"], os.environ["WECHAT_API_KEY"]
MERCHANT = {"appid": os.environ["WECHAT_APP_ID"], "mch_id": os.environ["WECHAT_MERCHANT_ID"]}
LARGEST_REPLY = 1024 * 1024
TLS = httpx2.create_ssl_context()
TLS.load_cert_chain(os.environ["WECHAT_CERT"])

# Any other code, such as SYSTEMERROR, leaves the refund in doubt.
FINAL = {"TRADE_OVERDUE", "USER_ACCOUNT_ABNORMAL", "INVALID_TRANSACTIONID", "PARAM_ERROR"}
PASSING = {"NOTENOUGH", "FREQUENCY_LIMITED", "INVALID_REQ_TOO_MUCH", "BIZERR_NEED_RETRY"}


class Refund(Effect, name="refund.create"):
    return_id: Identity[str]
    transaction_id: str
    total_fee: int  # What was paid, in fen.
    refund_fee: int


def signature(fields: dict[str, str], key: str) -> str:
    pairs = [f"{name}={it}" for name, it in sorted(fields.items()) if it and name != "sign"]
    text = "&".join([*pairs, f"key={key}"])
    return hmac.new(key.encode(), text.encode(), "sha256").hexdigest().upper()


async def post(path: str, content: bytes) -> bytes:
    body = b""
    async with (
        httpx2.AsyncClient(verify=TLS, timeout=current().remaining) as http,
        http.stream("POST", URL + path, content=content) as reply,
    ):
        async for chunk in reply.aiter_bytes():  # Inflated a piece at a time.
            if len(body := body + chunk) > LARGEST_REPLY:
                raise ValueError("the reply is too large")
    return body


async def call(path: str, **fields: str) -> dict[str, str]:
    """Raises unless the reply is whole and signed, which leaves a send or a probe in doubt."""
    fields |= {**MERCHANT, "nonce_str": secrets.token_hex(16), "sign_type": "HMAC-SHA256"}
    root = ElementTree.Element("xml")
    for name, value in {**fields, "sign": signature(fields, KEY)}.items():
        ElementTree.SubElement(root, name).text = value
    body = await post(path, ElementTree.tostring(root, "utf-8"))
    said = {it.tag: it.text or "" for it in ElementTree.fromstring(body)}
    if not hmac.compare_digest(said.get("sign", "").encode(), signature(said, KEY).encode()):
        raise ValueError(f"the reply is not signed with our key: {said.get('return_msg')}")
    return said


async def send(refund: Refund, reference: str) -> dict[str, str] | Rejected | NotSent | Ambiguous:
    try:
        said = await call(
            "/secapi/pay/refund",
            out_refund_no=reference,
            transaction_id=refund.transaction_id,
            total_fee=str(refund.total_fee),
            refund_fee=str(refund.refund_fee),
        )
    except (httpx2.ConnectError, httpx2.ConnectTimeout):
        return NotSent("could not connect")
    if said.get("result_code") == "SUCCESS" and said["out_refund_no"] == reference:
        return {"id": said["refund_id"], "status": "PROCESSING"}  # Accepted, and not yet paid.
    code = said.get("err_code")
    answer = Rejected if code in FINAL else NotSent if code in PASSING else Ambiguous
    return answer(f"{code}: {said.get('err_code_des')}")


async def probe(refund: Refund, reference: str) -> list[dict[str, str]] | Indeterminate:
    said = await call("/pay/refundquery", out_refund_no=reference)
    if said.get("result_code") == "SUCCESS" and said["out_refund_no_0"] == reference:
        return [{"id": said["refund_id_0"], "status": said["refund_status_0"]}]
    code = said.get("err_code")
    return [] if code == "REFUNDNOTEXIST" else Indeterminate(f"the query failed: {code}")


refunds = FunctionDestination(
    "wechat",
    send,
    probe=probe,
    key_window="forever",  # One out_refund_no is refunded once, however often it is sent.
    # CHANGE stays pending: the bank sent the money back, and the merchant may still pay it out.
    progress=Progress("status", succeeded=["SUCCESS"], failed=["REFUNDCLOSE"]),
)
