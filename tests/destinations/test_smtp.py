import asyncio
import ssl
import time
from base64 import b64encode
from dataclasses import replace
from email import message_from_bytes, policy

import httpx
import pytest
import trustme
from aiosmtpd.smtp import SMTP, AuthResult

from onceward import (
    Ambiguous,
    ConfigError,
    Effect,
    Identity,
    NotSent,
    Ok,
    Outbound,
    Rejected,
    Smtp,
    Wording,
)
from onceward.core.model.effects import intent_of
from onceward.local.postgres import binaries
from onceward.local.processes import Child, free_port
from onceward.service.config import load
from tests.docs.pages import blocks

PASSWORD = "correct-horse"
BASICS = {"host": "127.0.0.1", "sender": "Café <shop@example.test>"}


class Mail(Effect, name="mail.send"):
    to: Identity[str]
    subject: Wording[str] = "Your receipt"
    body: Wording[str] = "Thank you."
    html: Wording[str] | None = None


def outbound(to="ada@example.test", **more):
    intent = intent_of(Mail(to=to, **more), "s")
    return Outbound(intent.subject, "ow_1", Mail, intent.payload, time.monotonic() + 30)


class Mailbox:
    def __init__(self):
        self.messages, self.logins, self.reply = [], [], "250 queued"
        self.arrived, self.release = asyncio.Event(), None
        self.on_data = lambda: None

    async def handle_DATA(self, server, session, envelope):
        if self.reply is None or self.reply.startswith("250"):
            self.messages.append(message_from_bytes(envelope.content, policy=policy.default))
        self.arrived.set()
        if self.release:
            await self.release.wait()
        if self.reply is None:
            server.transport.abort()
        return self.reply or "250 lost"

    async def handle_QUIT(self, *_):
        return "421 going away"

    def authenticate(self, server, session, envelope, mechanism, given):
        self.logins.append(given)
        if given.password == PASSWORD.encode():
            return AuthResult(success=True)
        quoted = f"{given.password.decode()} {b64encode(given.password).decode()}"
        return AuthResult(success=False, handled=False, message=f"535 no such login {quoted}")


@pytest.fixture
def mailbox():
    return Mailbox()


@pytest.fixture
async def serve(mailbox, tmp_path):
    servers = []

    class Session(SMTP):
        async def push(self, status):
            if status[:3] == "354":
                mailbox.on_data()
            await super().push(status)

    async def start(offers="none", trusted=True, certified="127.0.0.1", **options):
        authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        authority.issue_cert(certified).configure_cert(context)
        authority.cert_pem.write_to_path(tmp_path / "ca.pem")
        server = await asyncio.get_running_loop().create_server(
            lambda: Session(
                mailbox,
                hostname="localhost",
                tls_context=context if offers == "starttls" else None,
                authenticator=mailbox.authenticate,
                auth_require_tls=False,
            ),
            "127.0.0.1",
            0,
            ssl=context if offers == "implicit" else None,
        )
        servers.append(server)
        options = {"tls": offers, "ca_file": tmp_path / "ca.pem" if trusted else None, **options}
        return Smtp(**BASICS, port=server.sockets[0].getsockname()[1], **options)

    yield start
    for server in servers:
        server.close()


@pytest.mark.parametrize("tls", ["starttls", "implicit"])
async def test_it_sends_over_tls_with_a_login(serve, mailbox, tls):
    smtp = await serve(tls, username="shop", password=PASSWORD)
    answer = await smtp.send(outbound(body="Olá\n.\n..two"))
    assert answer == Ok("<ow_1@example.test>", {"reply": "SMTP 250: queued"})
    [message] = mailbox.messages
    assert message.get_content().splitlines() == ["Olá", ".", "..two"]
    assert (message["From"], message["X-Onceward-Reference"]) == (BASICS["sender"], "ow_1")


@pytest.mark.parametrize(
    ("setup", "verdict"),
    [
        ({"offers": "starttls", "trusted": False}, NotSent),
        ({"offers": "implicit", "certified": "other.test"}, NotSent),
        ({"offers": "none", "tls": "starttls"}, NotSent),
    ],
)
async def test_no_password_leaves_without_verified_tls(serve, mailbox, setup, verdict):
    smtp = await serve(**setup, username="shop", password=PASSWORD)
    assert isinstance(await smtp.send(outbound()), verdict)
    assert mailbox.logins == mailbox.messages == []


async def test_a_wrong_password_is_refused_and_not_quoted(serve):
    smtp = await serve(username="shop", password="wrong-horse", allow_plaintext_auth=True)
    assert await smtp.send(outbound()) == NotSent("SMTP 535: no such login [secret] [secret]")


@pytest.mark.parametrize(
    ("reply", "verdict", "kept"),
    [
        ("451 4.3.0 queue file write error", Ambiguous, 0),
        ("550 5.4.5 Daily user sending quota exceeded", NotSent, 0),
        ("552 5.2.2 mailbox is over quota", Rejected, 0),
        ("550 spam", Rejected, 0),
        ("354 go on", Ambiguous, 0),
        ("OK", Ambiguous, 0),
        (None, Ambiguous, 1),
    ],
)
async def test_the_reply_to_the_dot_decides(serve, mailbox, reply, verdict, kept):
    mailbox.reply = reply
    assert isinstance(await (await serve()).send(outbound()), verdict)
    assert len(mailbox.messages) == kept


async def test_half_of_a_250_is_no_proof(serve, mailbox):
    async def hang_up(server, *_):
        await server.push("250-and more follows")
        server.transport.close()
        return "250 lost"

    mailbox.handle_DATA = hang_up
    assert isinstance(await (await serve()).send(outbound()), Ambiguous)


@pytest.mark.parametrize("end", ["\r\n", "\n", "\r"])
async def test_a_dot_in_the_text_does_not_end_the_message(serve, mailbox, end):
    text = end.join(["one", ".", "NOOP", ".", "two"])
    assert isinstance(await (await serve()).send(outbound(body=text)), Ok)
    [message] = mailbox.messages
    assert message.get_content().splitlines() == text.splitlines()


async def test_the_dot_is_withheld_once_the_claim_expires(serve, mailbox):
    readings = []

    def clock():
        # Time is up on the second look after DATA: the text has gone, and only the dot is left.
        return readings.pop(0) if readings else 0

    mailbox.on_data = lambda: readings.extend([0, 31])
    answer = await (await serve()).send(replace(outbound(), deadline=30, clock=clock))
    assert isinstance(answer, NotSent)
    assert readings == mailbox.messages == []


async def test_a_250_after_the_deadline_is_still_returned(serve, mailbox):
    now, mailbox.release = [0], asyncio.Event()
    late = replace(outbound(), deadline=30, clock=lambda: now[0])
    sending = asyncio.create_task((await serve()).send(late))
    await mailbox.arrived.wait()
    now[0] = 31
    sending.cancel()
    mailbox.release.set()
    assert isinstance(await sending, Ok)


@pytest.mark.parametrize(
    "subject",
    ["Hi\r\nBcc: b@example.test", "=?utf-8?q?a=0D=0ABcc:_b?=", "é\u2028Bcc: b", "x" * 2000, ""],
    ids=["newline", "encoded", "unicode", "long", "empty"],
)
async def test_a_subject_adds_no_header(serve, mailbox, subject):
    await (await serve()).send(outbound(subject=subject))
    [message] = mailbox.messages
    assert "Bcc" not in message
    assert message["Subject"] == " ".join(subject.split())


@pytest.mark.parametrize("to", ["a@example.test, b@example.test", "Ada <a@example.test>", "ada"])
async def test_there_is_one_bare_recipient(serve, mailbox, to):
    assert isinstance(await (await serve()).send(outbound(to)), Rejected)
    assert not mailbox.messages


def test_a_second_recipient_is_refused_at_start_up():
    class Copied(Mail, name="mail.copied"):
        cc: str

    with pytest.raises(ConfigError, match="one effect for each recipient"):
        Smtp(**BASICS).check(Copied)


@pytest.mark.parametrize(
    ("options", "blamed"),
    [
        ({"tls": "none", "username": "shop", "password": PASSWORD}, "allow_plaintext_auth"),
        ({"username": "shop"}, "password"),
        ({"key_window": "1h"}, "key_window"),
        ({"host": "127.0.0.1:25"}, "host"),
        ({"sender": "shop"}, "sender"),
    ],
)
def test_bad_options_are_named(options, blamed):
    with pytest.raises(ConfigError, match=blamed):
        Smtp(**{**BASICS, **options})


def test_the_documented_toml_loads(tmp_path, monkeypatch):
    [shown] = blocks("docs/reference/destinations.md", "toml", under="E-mail over SMTP")
    path = tmp_path / "onceward.toml"
    path.write_text(shown)
    monkeypatch.setenv("SMTP_PASSWORD", PASSWORD)
    [smtp] = load(path).routes.values()
    assert smtp.declaration.tier == "C3"
    smtp.check(Mail)


async def test_mailpit_keeps_one_message_and_refuses_a_stranger(tmp_path):
    web, port = free_port(), free_port()
    command = [
        await binaries("mailpit=1.30.1") / "mailpit",
        *("--listen", f"127.0.0.1:{web}", "--smtp", f"127.0.0.1:{port}"),
        *("--database", tmp_path / "mailpit.db", "--disable-version-check", "--smtp-disable-rdns"),
        *("--smtp-allowed-recipients", r"@example\.test$"),
    ]
    async with Child(command, tmp_path / "mailpit.log") as child, httpx.AsyncClient() as http:
        await (await child.ready(web)).ready(port)
        smtp = Smtp(**BASICS, port=port, tls="none")
        sent = await smtp.send(outbound(subject="Reçu", html="<p>Thank you.</p>"))
        refused = await smtp.send(outbound("ada@elsewhere.test"))
        [kept] = (await http.get(f"http://127.0.0.1:{web}/api/v1/messages")).json()["messages"]
    assert (f"<{kept['MessageID']}>", kept["Subject"]) == (sent.id, "Reçu")
    assert isinstance(refused, Rejected)
    assert refused.reason.startswith("SMTP 550")


async def test_a_refusing_greeting_is_not_about_the_message():
    def greet(_, writer):
        writer.write(b"554 no service for you\r\n")

    async with await asyncio.start_server(greet, "127.0.0.1", 0) as server:
        smtp = Smtp(**BASICS, tls="none", port=server.sockets[0].getsockname()[1])
        assert await smtp.send(outbound()) == NotSent("SMTP 554: no service for you")
