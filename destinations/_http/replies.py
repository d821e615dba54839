"""What a reply proves, for HTTP and MCP. What can't be read, or fits no rule, is doubt."""

import json
import re
from codecs import BOM_UTF8
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple
from urllib.parse import unquote

from onceward.core.model.answers import Ambiguous, Answer, Exists, Flaw, NotSent, Ok, Rejected
from onceward.core.model.declaration import Progress, status_word
from onceward.core.model.states import Stage
from onceward.core.options import Mistake
from onceward.core.values import brief, dig, dig_all
from onceward.destinations._http.conditions import Condition, Meaning, Rule, conditions
from onceward.destinations._http.templates import id_at, with_value_at
from onceward.destinations._http.wire import HEADER, Reply

# HTTP itself says that a request was not applied if it is answered with a demand to sign in.
_SIGN_IN: dict[int, Meaning] = {401: "not_sent", 407: "not_sent"}
# Not "cancelled", which is how a request to cancel succeeds.
_FAILED = r"(error|fail|fatal|declin|denied|refused|rejected|false)"
_VOID = ("canceled", "cancelled", "void", "voided", "reversed", "expired")
_VERDICT = r"(status|state|result|outcome|ack|ok|(is_?)?success)(_?code)?"
_VERDICT_KEY = re.compile(_VERDICT, re.IGNORECASE)
_ERROR_KEY = re.compile(r"err(ors?)?(_?code)?|incomplete_results|timed_out", re.IGNORECASE)
_USER_ERRORS = {"data": "data.*.userErrors.*", "userErrors": "userErrors.*"}
# A web page, JSON that did not parse, an XML fault, or a text that gives bad news.
_NOT_A_RECEIPT = re.compile(
    rf"""<(!doctype\s+html|html|head|body|form)\b | \{{\s*("|$) | \0"
    | <(\w+:)?(fault|error)(?!>0?</)[\s>] | (^\W*|\b{_VERDICT}\W{{1,4}}){_FAILED}""".encode(),
    re.IGNORECASE | re.VERBOSE,
)


class Verdict(NamedTuple):
    means: Meaning
    why: str = ""
    """For a doubt that a change to the declaration might spare."""


class Reader:
    def __init__(
        self,
        rules: Sequence[Rule | Mapping[str, Any]],
        id_field: str | None,
        progress: Progress | None,
        by_status: Mapping[int, Meaning] = {200: "ok"},
    ) -> None:
        """With `id_field` None, an id is taken from "id" but is not required."""
        self.rules, self._by_status = conditions("replies", Rule, rules), by_status
        self.id_field, self._progress = "id" if id_field is None else id_field, progress
        self.needs_id = bool(id_field or (progress and progress.url))
        # Where the reply has the object: "refund" for "refund.id".
        self._envelope = (
            "" if self.id_field.startswith(HEADER) else self.id_field.rpartition(".")[0]
        )
        self._names_success = any(rule.means == "ok" for rule in self.rules)
        for index, rule in enumerate(self.rules):
            if not rule.status_only:
                continue
            for status in rule.status:
                listed = None if status in _SIGN_IN else by_status.get(status)
                if listed in ("rejected", "not_sent") and listed != rule.means:
                    raise Mistake(
                        "replies",
                        str(index),
                        f"status {status} is also in {listed}, "
                        "which gives it two meanings; keep one",
                    )

    def answer(self, parts: Sequence[Reply], result: Any, said: Callable[[], str]) -> Answer:
        """An HTTP reply is one part, and a tool's result has one for each block.

        `said` gives its words without secrets, which a success is spared.
        """
        made = next(filter(None, map(self._id, parts)), None)
        verdict = self._verdict(parts, made)
        if verdict.means == "ok":
            return Ok(made, result)
        reason = brief(f"{verdict.why}: {said()}" if verdict.why else said())
        match verdict.means:
            case "exists":
                return Exists(reason)
            case "rejected":
                return Rejected(reason)
            case "not_sent":
                return NotSent(reason, parts[0].retry_after)
            case "ambiguous":
                return Ambiguous(reason)

    def flaw_of(
        self, item: Any, ignore: Sequence[Condition], by_facts: Collection[str] = ()
    ) -> Flaw | None:
        """Why an object that a probe found may be no proof.

        `by_facts` has the paths by which it was found, if not by a reference.
        """
        if any(condition.holds(as_reply(item)) for condition in ignore):
            return Flaw.IGNORED
        return Flaw.SUSPECT if self._suspects(item, by_facts) else None

    def _suspects(self, item: Any, by_facts: Collection[str]) -> bool:
        """Whether the object would, as a reply, have been no proof of success."""
        if progress := self._progress:
            said = status_word(dig(item, progress.probe_field or progress.field))
            if progress.stage(said) is not Stage.PENDING:
                return False
        unasked = {"status", "state"}.difference(by_facts) if by_facts else ()
        if any(str(dig(item, key)).lower() in _VOID for key in unasked):
            return True
        reply = as_reply(with_value_at(None, self._envelope, item) if self._envelope else item)
        for rule in self.rules:
            if not rule.paths:
                continue
            for status in rule.status or [200]:
                if status < 300 and rule.holds(Reply(status, {}, reply.body)):
                    return rule.means not in ("ok", "exists")
        successes = [it.excludes(reply) for it in self.rules if it.means == "ok" and it.where]
        return (any(successes) and all(successes)) or self._looks_failed(reply)

    def _verdict(self, parts: Sequence[Reply], made: str | None) -> Verdict:
        status, ruled, unruled = parts[0].status, [], []
        for part in parts:
            if by_rule := self._by_rule(part):
                ruled.append(by_rule)
            else:
                unruled.append(part)
        if len({it.means for it in ruled}) > 1:
            return Verdict("ambiguous", "its parts disagree")
        verdict = ruled[0] if ruled else Verdict(self._by_status.get(status, "ambiguous"))
        if verdict.means != "ok":
            beside = ruled and any(map(self._id, unruled))
            return Verdict("ambiguous", "another part names an object") if beside else verdict
        if not ruled and self._names_success:
            return Verdict("ambiguous", "no rule matches")
        if 300 <= status < 400 and not any(
            it.holds(parts[0]) for it in self.rules if it.means == "ok" and not it.status_only
        ):
            return Verdict("ambiguous", "a redirect needs a rule on its Location")
        if any(map(self._looks_failed, unruled)):
            return Verdict("ambiguous", "it does not look like success")
        readable = ruled and any(part.at(self.id_field) for part in parts)
        if self.needs_id and not (made or status == 204 or readable):
            return Verdict("ambiguous", f"no id stands at id_field, {self.id_field!r}")
        return verdict

    def _by_rule(self, reply: Reply) -> Verdict | None:
        listed = self._by_status.get(reply.status)
        # One recipient that was refused makes a mix, whichever rule comes first.
        counted = {path for rule in self.rules if rule.refuses for path in rule.paths}
        for index, rule in enumerate(self.rules):
            holds = rule.holds(reply, every=not counted.isdisjoint(rule.paths))
            if holds:
                return Verdict(rule.means)
            if holds is None and rule.holds(reply):
                return Verdict("ambiguous", f"replies.{index} fits only a part of it")
            if holds is None and not (rule.refuses and listed in ("not_sent", rule.means)):
                return Verdict("ambiguous", f"replies.{index} needs JSON, and it is not")
        return None

    def _looks_failed(self, reply: Reply) -> bool:
        if not isinstance(body := reply.json(), dict | list):
            tag = reply.body.removeprefix(BOM_UTF8).lstrip().startswith(b"<")
            page = tag and "html" in reply.headers.get("content-type", "")
            return page or bool(_NOT_A_RECEIPT.search(reply.body))
        progress = self._progress  # It deals with the failures that it lists.
        if progress and status_word(dig(reply.at(progress.field), "0")) in progress.failed:
            return False
        # With no id where one is looked for, the object may be one level down.
        inner = dig_all(body, self._envelope or ("" if self._id(reply) else "*"))
        objects = [it for it in inner if isinstance(it, dict) and it is not body]
        return any(map(admits_failure, [*(body if isinstance(body, list) else [body]), *objects]))

    def _id(self, reply: Reply) -> str | None:
        found = id_at(reply.at(self.id_field), "0") if self.id_field else None
        if not (found and self.id_field.startswith(HEADER)):
            return found
        if self.id_field.lower().endswith("location") or re.match("https?://|/", found):
            return unquote(re.split("[?#;]", found)[0].rstrip("/").rpartition("/")[2]) or None
        return found


def statuses(
    ok: Collection[int],
    rejected: Collection[int],
    not_sent: Collection[int],
    conflicts: Collection[int],
) -> dict[int, Meaning]:
    declared: dict[int, Meaning] = {}
    lists: dict[Meaning, Collection[int]] = {"ok": ok, "rejected": rejected, "not_sent": not_sent}
    for means, listed in lists.items():
        lowest = 200 if means == "ok" else 300
        if not all(lowest <= status <= 599 for status in listed):
            raise Mistake(means, f"list only statuses from {lowest} to 599")
        if both := declared.keys() & set(listed):
            raise Mistake(means, f"status {min(both)} is given two meanings; keep one")
        declared |= dict.fromkeys(listed, means)
    declared |= dict.fromkeys(set(conflicts) - set(ok), "ambiguous")
    return _SIGN_IN | declared


def as_reply(item: Any) -> Reply:
    return Reply(200, {}, json.dumps(item, default=float).encode())


def admits_failure(body: Any) -> bool:
    """Some APIs answer 200 with an error, beside an empty or partial result."""
    if isinstance(body, str):
        return bool(_NOT_A_RECEIPT.match(body.encode(errors="replace")))
    if not isinstance(body, dict):
        return False
    for key, value in body.items():
        if _ERROR_KEY.fullmatch(key) and _says_something(value):
            return True
        is_verdict = _VERDICT_KEY.fullmatch(key) and isinstance(value, str | bool)
        if is_verdict and re.match(rf"(\w+_)?{_FAILED}", str(value), re.I):
            return True
    return any(any(dig_all(body, path)) for key, path in _USER_ERRORS.items() if key in body)


def _says_something(error: Any) -> bool:
    """Some APIs give every success an error of 0."""
    parts = [error]
    for part in parts:  # It grows, since a reply may be nested deeper than calls can be.
        if isinstance(part, dict):
            parts += part.values()
        elif part and str(part).lower() not in ("0", "none", "null", "false", "ok"):
            return True
    return False
