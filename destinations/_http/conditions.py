"""Conditions on a reply, as a declaration writes them."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from decimal import Decimal
from typing import Annotated, Any, Literal, Self, TypeAlias, TypeVar

from pydantic import Strict, model_validator

from onceward.core.options import Mistake, Table, checked_as, list_of, optional, required, within
from onceward.destinations._http.templates import leaves
from onceward.destinations._http.wire import Reply

Meaning: TypeAlias = Literal["ok", "exists", "rejected", "not_sent", "ambiguous"]
Statuses = Annotated[Collection[int], list_of(int, "a list of HTTP statuses, such as [401, 422]")]
_PLAIN = (str, int, bool, Decimal, float)


class Condition(Table):
    status: Statuses = optional("Any of these statuses.")
    headers: dict[str, str] = optional("Each header matches this text, with * for any text.")
    where: dict[str, Any] = optional("Each dotted path holds this value, or any of a list.")
    has: str = optional("Something stands at this dotted path.")
    contains: str = optional("The body holds this text.")
    empty: bool = optional("The body is {}, [] or nothing.")

    @model_validator(mode="after")
    def _can_match(self) -> Self:
        if self.where:
            self.where = {k: it if isinstance(it, list) else [it] for k, it in leaves(self.where)}
        if self.status is None and self.status_only:
            raise Mistake("has no condition; give status, headers, where, has, contains or empty")
        if self.status is not None and not (
            self.status and all(200 <= n < 600 for n in self.status)
        ):
            raise Mistake("status", "can never match; list statuses from 200 to 599")
        for path, allowed in (self.where or {}).items():
            if not allowed or not all(isinstance(each, _PLAIN) for each in allowed):
                raise Mistake("where", path, "can never match; give a value or a list of values")
        bodiless = self.empty or (self.status and set(self.status) <= {204, 304})
        if bodiless and (self.paths or self.contains):
            raise Mistake("can never match, since such a reply has no body to look in")
        return self

    @property
    def paths(self) -> list[str]:
        return [*(self.where or ()), *filter(None, [self.has])]

    @property
    def status_only(self) -> bool:
        return not (self.headers or self.paths or self.contains or self.empty)

    def holds(self, reply: Reply, *, every: bool = False) -> bool | None:
        """None if it needs what can't be read, or with `every`, if only some items at a `*` fit."""
        if self.status is not None and reply.status not in self.status:
            return False
        results = [*self._tests(reply, every)]
        if False in results:
            return False
        return None if None in results else True

    def excludes(self, reply: Reply) -> bool:
        """Whether a path has some other value. A path that is missing excludes nothing."""
        return any(
            found is not None and not _fits(found, allowed)
            for path, allowed in (self.where or {}).items()
            for found in reply.at(path) or ()
        )

    def _tests(self, reply: Reply, every: bool) -> Iterator[bool | None]:
        for name, pattern in (self.headers or {}).items():
            yield name.lower() in reply.headers and self._like(reply.headers[name.lower()], pattern)
        if self.empty is not None:
            yield self.empty == (reply.json() in ({}, []) or not reply.body.strip())
        if self.contains:
            yield reply.contains(self.contains)
        wanted: list[tuple[str, Sequence[object] | None]] = [*(self.where or {}).items()]
        if self.has:
            wanted.append((self.has, None))
        for path, allowed in wanted:
            fits = {_fits(found, allowed) for found in reply.at(path) or ()}
            undecided = not fits or (every and len(fits) > 1)
            yield None if undecided else any(fits)

    def _like(self, value: str, pattern: str) -> bool:
        return bool(re.fullmatch(".*".join(map(re.escape, pattern.split("*"))), value))

    def covers(self, other: "Condition") -> bool:
        """Whether this holds of every reply of which the other does."""
        theirs = other.where or {}
        return (
            (self.status is None or set(other.status or [0]) <= set(self.status))
            and (self.headers or {}).items() <= (other.headers or {}).items()
            and self.has in (None, other.has)
            and (self.contains or "") in (other.contains or "")
            and self.empty in (None, other.empty)
            and all(
                path in theirs and all(_fits(value, allowed) for value in theirs[path])
                for path, allowed in (self.where or {}).items()
            )
        )


class Rule(Condition):
    means: Annotated[Meaning, required("What such a reply proves.")]

    @property
    def refuses(self) -> bool:
        return self.means in ("rejected", "not_sent")

    def _like(self, value: str, pattern: str) -> bool:
        # A sign-in page has the address that was wanted in its query: /login?next=/orders/7.
        bare = self.means == "ok" and "?" not in pattern
        return super()._like(re.split("[?#]", value)[0] if bare else value, pattern)


Rules = Annotated[
    Sequence[Rule | Mapping[str, Any]], checked_as(Annotated[list[Rule], Strict(False)])
]
Conditions = Annotated[Sequence[Any], checked_as(Annotated[list[Condition], Strict(False)])]
C = TypeVar("C", bound=Condition)


def conditions(setting: str, kind: type[C], given: Sequence[C | Mapping[str, Any]]) -> list[C]:
    found: list[C] = []
    for index, each in enumerate(given):
        with within(setting, str(index)):
            rule = kind.model_validate(each)
            if earlier := [at for at, it in enumerate(found) if it.covers(rule)]:
                raise Mistake(
                    f"can never match: {setting}.{earlier[0]} takes every such reply first"
                )
        found.append(rule)
    return found


def _fits(found: object, allowed: Sequence[object] | None) -> bool:
    if allowed is None:
        return found is not False and found not in (None, "", [], {})
    return any(
        _exact(found) == _exact(wanted) and isinstance(found, bool) == isinstance(wanted, bool)
        for wanted in allowed
    )


def _exact(value: object) -> object:
    return Decimal(str(value)) if isinstance(value, float) else value
