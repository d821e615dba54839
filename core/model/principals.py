"""Who has a token, and what they may do."""

import re
from fnmatch import fnmatchcase

from msgspec.structs import replace

from onceward.core.errors import Forbidden, InvalidEffect
from onceward.core.model.callers import Signature, sign
from onceward.core.model.identity import Subject, clean_name
from onceward.core.model.stored import Frozen


class Principal(Frozen, frozen=True):
    name: str | None = None
    """None for the two tokens that have no name and no limits."""
    operator: bool = False
    scopes: tuple[str, ...] = ()
    """Patterns, in which `*` stands for any text. Empty for every scope."""
    types: tuple[str, ...] = ()
    bind: dict[str, str] = {}
    """Fields that are fixed for a conversation over MCP."""
    expires_at: float | None = None
    made_by: str = ""
    made_at: float = 0
    revoked: Signature | None = None

    @property
    def limited(self) -> bool:
        return bool(self.scopes or self.types)

    @property
    def pattern(self) -> str:
        """For its scopes, in a form that Python, SQLite and PostgreSQL read alike."""
        spelt = ("(?:.|\n)*".join(map(re.escape, each.split("*"))) for each in self.scopes)
        return f"^(?:{'|'.join(spelt)})$"

    @property
    def sole_scope(self) -> str | None:
        return self.scopes[0] if len(self.scopes) == 1 and "*" not in self.scopes[0] else None

    def has_scope(self, scope: str) -> bool:
        return not self.scopes or any(_matches(each, scope) for each in self.scopes)

    def has_type(self, effect_type: str) -> bool:
        return not self.types or effect_type in self.types

    def reaches(self, subject: Subject) -> bool:
        return self.has_scope(subject.scope) and self.has_type(subject.effect_type)

    def require(self, effect_type: str, scope: object) -> None:
        if not (self.has_type(effect_type) and self.has_scope(clean_name("scope", scope))):
            raise Forbidden("this token may not ask for that type in that scope")

    def require_all(self) -> None:
        if self.limited:
            raise Forbidden("this needs a token that is not limited to some scopes or types")

    def signs(self, by: str | None, reason: str) -> Signature:
        """A named token signs with its name, whatever `by` says."""
        return replace(sign(self.name or by or "", reason), token=self.name is not None)

    def checked(self) -> "Principal":
        """A new one, as it is stored."""
        scopes = tuple(clean_name("scope", each) for each in self.scopes)
        if any(each.count("*") > 3 for each in scopes):
            raise InvalidEffect("scope", "may hold at most three *")
        types = tuple(clean_name("type", each) for each in self.types)
        made = replace(self, name=clean_name("name", self.name), scopes=scopes, types=types)
        if made.bind and (made.operator or not made.sole_scope):
            raise InvalidEffect("bind", "is for a caller's token with exactly one scope, and no *")
        return made


def maker_of(name: str) -> str:
    """A token that another made is named after it, as in "ana/chat-1". Any other is its own."""
    return name.partition("/")[0]


ANYONE = Principal(operator=True)


def _matches(pattern: str, scope: str) -> bool:
    return fnmatchcase(scope, re.sub(r"[\[?]", r"[\g<0>]", pattern))
