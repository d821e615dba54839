"""One e-mail to one recipient. Nothing is committed until the final dot."""

import asyncio
import re
import smtplib
import threading
import time
from base64 import b64encode
from collections.abc import Callable
from contextlib import suppress
from email import policy
from email.header import Header
from email.message import EmailMessage
from email.utils import formataddr, formatdate, parseaddr
from enum import StrEnum
from typing import Annotated, Required, Unpack

from pydantic import AfterValidator, Field, Strict

from onceward.core import values
from onceward.core.errors import ConfigError
from onceward.core.model.answers import Ambiguous, Answer, NotSent, Ok, Rejected
from onceward.core.model.declaration import (
    Concurrency,
    DestinationOptions,
    Seconds,
    common_options,
    to_seconds,
)
from onceward.core.model.effects import Effect, Role, type_of
from onceward.core.options import Expanded, Mistake, checked, checked_as, option, required
from onceward.destinations.base import Destination, Outbound, check_field
from onceward.destinations.secrets import Secrets
from onceward.destinations.tls import CaFile, trusting

STAMP = "X-Onceward-Reference"
_ATOM, _LABEL = r"[A-Za-z0-9!#$%&'*+/=?^_`{|}~-]+", r"[A-Za-z0-9-]+"
_ADDRESS = re.compile(rf"(?!.*=\?)(?=.{{3,254}}\Z){_ATOM}(\.{_ATOM})*@{_LABEL}(\.{_LABEL})*")
_QUIT_TIMEOUT = 2.0
# A login, a relay that is closed to us, or our own quota. A full mailbox is the recipient's.
_LOGIN_CODES = (530, 534, 535, 538)
_ABOUT_US = re.compile(
    r"\b5\.(4\.5|7\.(8|9|11|57))\b|relay\w* (access )?(denied|not permitted)|"
    r"(client host|sender address|helo command) rejected|"
    r"authentication (is )?required|(daily|sending|rate|hourly) (\w+ )?(quota|limit)",
    re.IGNORECASE,
)


class Tls(StrEnum):
    STARTTLS = "starttls"
    IMPLICIT = "implicit"
    NONE = "none"


_PORTS = {Tls.STARTTLS: 587, Tls.IMPLICIT: 465, Tls.NONE: 25}


def _host(host: str) -> str:
    if not re.fullmatch(r"[\w.-]+|[0-9A-Fa-f.]*(:[0-9A-Fa-f.]*){2,}", host):
        raise Mistake("give a bare name such as smtp.example.com; `port` is separate")
    return host


def _sender(sender: str) -> str:
    _, address = parseaddr(sender)
    if not (sender.isprintable() and sender.count("@") == 1 and _ADDRESS.fullmatch(address)):
        raise Mistake('write one address, such as "Shop <shop@example.com>"')
    return sender


def _ascii_line(text: str) -> str:
    if not (text.isascii() and text.isprintable()):
        raise Mistake("must be one line of ASCII")
    return text


_Host = Annotated[Expanded, AfterValidator(_host)]
_Sender = Annotated[Expanded, AfterValidator(_sender)]
_Line = Annotated[Expanded, AfterValidator(_ascii_line)]


class SmtpOptions(DestinationOptions, total=False):
    host: Required[Annotated[_Host, required("The mail server's name.")]]
    sender: Required[Annotated[_Sender, required('One address, as "Shop <shop@example.com>".')]]
    port: Annotated[int | None, Field(ge=1, le=65535), option(None, "By default it follows `tls`.")]
    tls: Annotated[
        Tls | str,
        checked_as(Annotated[Tls, Strict(False)]),
        option("starttls", "How the connection is secured."),
    ]
    ca_file: CaFile
    username: Annotated[_Line | None, option(None, "The login, with `password`.")]
    password: Annotated[_Line | None, option(None, "The password, with `username`.")]
    allow_plaintext_auth: Annotated[bool, option(False, 'Allows a login with tls = "none".')]
    reply_timeout: Annotated[
        Seconds, option("10m", "How long to wait for the reply to the final dot.")
    ]
    concurrency: Annotated[
        Concurrency, option(8, "Sends in flight for each process. Mail servers allow few.")
    ]


class Smtp(Destination):
    """Hands one message to a mail server. See docs/reference/destinations.md."""

    watched = False

    def __init__(self, name: str = "smtp", **options: Unpack[SmtpOptions]) -> None:
        options = checked(SmtpOptions, options)
        if options["key_window"] is not None:
            raise Mistake("key_window", "SMTP has no idempotency key; remove it")
        super().__init__(name, probes=False, **common_options(options))
        self._tls = Tls(options["tls"])
        self._host, self._port = options["host"], options["port"] or _PORTS[self._tls]
        display, address = parseaddr(options["sender"])
        self._sender, self._from = address, formataddr((display, address))
        self._domain = address.split("@")[1]
        username, password, ca_file = options["username"], options["password"], options["ca_file"]
        self._login = _login(username, password)
        if self._login and self._tls is Tls.NONE and not options["allow_plaintext_auth"]:
            raise Mistake(
                "tls",
                "without it the password travels in the clear; "
                "turn it on, or set allow_plaintext_auth",
            )
        try:
            self._context = trusting(ca_file)
        except OSError:
            raise Mistake("ca_file", f"can't read PEM certificates from {ca_file}") from None
        self._reply_timeout = to_seconds(options["reply_timeout"])
        # A server may quote the password as AUTH LOGIN or AUTH PLAIN encoded it.
        sent = [password, f"\0{username}\0{password}"] if password else []
        self._known_secrets = Secrets(
            [*sent, *(b64encode(each.encode()).decode() for each in sent)]
        )

    def check(self, model: type[Effect]) -> None:
        check_field(model, "to", str, "the address of the one recipient")
        check_field(model, "subject", str, "the subject line")
        check_field(model, "body", str, "the plain text of the message")
        check_field(model, "html", str, "an alternative to the plain text", required=False)
        declared = type_of(model)
        if declared.roles["to"] is Role.WORDING:
            raise ConfigError(f"{declared.name}: to decides who gets it, so it can't be wording")
        if more := declared.roles.keys() & {"cc", "bcc"}:
            raise ConfigError(
                f"{declared.name}: {min(more)} would not be sent; use one effect for each recipient"
            )

    async def send(self, outbound: Outbound) -> Answer:
        if not _ADDRESS.fullmatch(outbound.fields["to"]):
            return Rejected("to must be one bare ASCII address, such as ada@example.com")
        loop = asyncio.get_running_loop()
        answered: asyncio.Future[Answer] = loop.create_future()
        abandoned = threading.Event()
        # An event loop's clock may stand still while the loop waits, so the thread has its own.
        until = time.monotonic() + outbound.remaining

        def remaining() -> float:
            return 0 if abandoned.is_set() else min(until - time.monotonic(), outbound.remaining)

        def report(answer: Answer) -> None:
            with suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(answered.set_result, answer)

        # Not in the loop's pool, where a slow server would starve other work and delay exit.
        arguments = (outbound, remaining, report)
        threading.Thread(target=self._session, args=arguments, daemon=True).start()
        try:
            return await asyncio.shield(answered)
        except asyncio.CancelledError:
            abandoned.set()
            if outbound.remaining > 0:
                raise
            # Cancelled at the deadline. The reply is the only evidence there will ever be.
            return await asyncio.shield(answered)

    def _session(
        self, outbound: Outbound, remaining: Callable[[], float], report: Callable[[Answer], None]
    ) -> None:
        client: smtplib.SMTP | None = None
        dot_sent = False
        answer: Answer

        def time_left() -> float:
            if (left := remaining()) <= 0:
                raise TimeoutError("the claim expired before the message was complete")
            return left

        try:
            message_id = f"<{outbound.reference}@{self._domain}>"
            message = self._message(outbound, message_id)
            client = self._connect(time_left())
            self._send_all_but_the_dot(client, outbound.fields["to"], message, time_left)
            time_left()
            dot_sent = True
            client.send(b".\r\n")
            _wait_at_most(client, max(self._reply_timeout, remaining()))
            code, said = client.getreply()
            if code == 250:
                answer = Ok(message_id, {"reply": self._quote(code, said)})
            elif 500 <= code <= 599:
                answer = self._refusal(code, said)
            else:  # A server whose filter timed out answers 451, although the filter delivers.
                answer = Ambiguous(self._quote(code, said))
        except Exception as error:
            reason = values.brief(self._known_secrets.scrub(f"{type(error).__name__}: {error}"))
            if dot_sent:
                answer = Ambiguous(f"no reply to the final dot ({reason})")
            elif isinstance(error, smtplib.SMTPDataError):
                answer = self._refusal(error.smtp_code, error.smtp_error)
            elif isinstance(error, smtplib.SMTPResponseException):
                answer = NotSent(self._quote(error.smtp_code, error.smtp_error))
            else:
                answer = NotSent(reason)
        # Reported first, so that nothing QUIT does can change it.
        report(answer)
        if client:
            with suppress(OSError):
                if isinstance(answer, Ok):
                    _wait_at_most(client, _QUIT_TIMEOUT)
                    client.quit()
            client.close()

    def _connect(self, timeout: float) -> smtplib.SMTP:
        address = (self._host, self._port, self._domain)
        if self._tls is Tls.IMPLICIT:
            return smtplib.SMTP_SSL(*address, timeout=timeout, context=self._context)
        return smtplib.SMTP(*address, timeout=timeout)

    def _send_all_but_the_dot(
        self, client: smtplib.SMTP, to: str, message: bytes, time_left: Callable[[], float]
    ) -> None:
        """`SMTP.data` would leave no room for a last check."""

        def timed() -> smtplib.SMTP:
            _wait_at_most(client, time_left())
            return client

        if self._tls is Tls.STARTTLS:
            timed().starttls(context=self._context)
        timed().ehlo_or_helo_if_needed()
        if self._login:
            timed().login(*self._login)
        for command, accepted in (
            (f"MAIL FROM:<{self._sender}>", (250,)),
            (f"RCPT TO:<{to}>", (250, 251)),
            ("DATA", (354,)),
        ):
            code, said = timed().docmd(command)
            if code not in accepted:
                # Up to the recipient, the server has heard of nothing but us.
                if command.startswith("MAIL"):
                    raise smtplib.SMTPResponseException(code, said)
                raise smtplib.SMTPDataError(code, said)
        timed().send(re.sub(rb"(?m)^\.", b"..", message))

    def _message(self, outbound: Outbound, message_id: str) -> bytes:
        fields, content = outbound.fields, EmailMessage(policy.SMTP)
        content.set_content(fields["body"], cte="quoted-printable")
        if fields.get("html"):
            content.add_alternative(fields["html"], subtype="html", cte="quoted-printable")
        headers = {
            "From": self._from,
            "To": fields["to"],
            "Subject": _subject(fields["subject"]),
            "Date": formatdate(usegmt=True),
            "Message-ID": message_id,
            STAMP: outbound.reference,  # Some relays replace the Message-ID.
        }
        # Written out here, because `EmailMessage` decodes encoded words, line breaks included.
        head = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
        return head.encode("ascii") + content.as_bytes().removesuffix(b"\r\n") + b"\r\n"

    def _refusal(self, code: int, said: bytes | str) -> Answer:
        about_us = code in _LOGIN_CODES or _ABOUT_US.search(" ".join(_text(said).split()))
        reason = self._quote(code, said)
        return Rejected(reason) if 500 <= code <= 599 and not about_us else NotSent(reason)

    def _quote(self, code: int, said: bytes | str) -> str:
        return values.brief(
            f"SMTP {code}: {' '.join(self._known_secrets.scrub(_text(said)).split())}"
        )


def _text(said: bytes | str) -> str:
    return said.decode(errors="replace") if isinstance(said, bytes) else said


def _login(username: str | None, password: str | None) -> tuple[str, str] | None:
    if username is None and password is None:
        return None
    if not username or not password:
        missing = "password" if username else "username"
        raise Mistake(missing, "is missing; give both username and password, or neither")
    return username, password


def _subject(text: str) -> str:
    line = " ".join(text.split())
    if re.fullmatch(r"[ -~]{0,900}", line) and "=?" not in line:
        return line
    return Header(line, "utf-8", header_name="Subject").encode(linesep="\r\n")


def _wait_at_most(client: smtplib.SMTP, timeout: float) -> None:
    if client.sock:
        client.sock.settimeout(timeout)
