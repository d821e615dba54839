"""Whether a row of an export says that its object exists."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from difflib import get_close_matches

from onceward.operations.tabular import UnusableFile, key, shown

# Headings and cells are matched as `key` spells them.
_STATUS = re.compile(
    r"(?!.*(add?ress|card|cvc|avs|dispute|shipping|billing|customer|kyc))"
    r"(.*(status|state)(code)?|.*(result|outcome)(code)?|success|statut|e?stado|stato|[ée]tat)"
)
_KIND = re.compile("typ|tipo|categor|kind|event|buchungstext|umsatzart")
_VERDICT = re.compile("status|state(?!ment)|result|outcome|response|ergebnis|sts$|^paid$")
_FAILURE_NOTE = re.compile(
    r"(failure|error|decline|reject|returncode).*|(fail|cancell?|void|revers|return)ed(at|on|date)?"
)
_NOTHING = re.compile(r"false|no|none|null|n/a|[0.,]*")
_FAILED = re.compile(
    "fail|cancel|declin|denied|reject|refus|revers|revert|return|void|expir|bounce|error|chargeback"
    "|rjct|storn|fehlge|abgelehnt|rück(buch|überw|last)|annul|échou|rejet|rechaz|mislukt"
    "|(not|un)(succe|paid|sent|complet|process|execut)|^(no|false)$"
)
_EXISTS = re.compile(
    "succe(ss|ssful|eded)|paid(out)?|completed?|pending|process(ed|ing)|settled|sent|booked|posted"
    "|cleared|executed|intransit|inprogress|accepted|approved|confirmed|captured|delivered|created"
    "|submitted|issued|available|done|ok|true|yes|s|p|acsc|acsp|accc|book|pdng|abgeschlossen"
    "|ausgeführt|ausstehend|bezahlt|erfolgreich|gebucht|terminé|payé|completado|pagado|voltooid"
)


@dataclass(frozen=True, slots=True)
class Status:
    chosen: bool = True
    """By `--where`."""
    doubt: str = ""
    """Why it does not show that its object exists."""
    undoes: bool = False
    """It is the failure of another row's object, under an id of its own perhaps."""


class Statuses:
    def __init__(
        self, header: list[str], own: Collection[int | None], where: Sequence[str]
    ) -> None:
        """The columns in `own` hold the caller's data, and say nothing of an outcome."""
        self.header, names = header, list(map(key, header))
        self.where, self.met = {it: _condition(it, header) for it in where}, set[tuple[int, str]]()
        self.asked = {at for at, _ in self.where.values()}
        others = {at: name for at, name in enumerate(names) if at not in own}
        # Beside a status or an address, a state is a part of a country.
        region = "state" if re.search("status|city|zip|country", " ".join(names)) else None
        self.statuses = [at for at, it in others.items() if _STATUS.fullmatch(it) and it != region]
        self.kinds = [at for at, it in others.items() if _KIND.search(it)]
        self.verdicts = self.statuses + [at for at, it in others.items() if _VERDICT.search(it)]
        self.notes = [at for at, it in others.items() if _FAILURE_NOTE.fullmatch(it)]
        self.stating = {*self.statuses, *self.asked}
        """The columns that are there only to say how each row ended."""

    @property
    def unmatched(self) -> list[str]:
        """Those of `where` that no row has had."""
        return [it for it, condition in self.where.items() if condition not in self.met]

    def read(self, row: list[str]) -> Status:
        row = row + [""] * (len(self.header) - len(row))
        met = {(at, row[at].casefold()) for at in self.asked} & {*self.where.values()}
        self.met |= met
        chosen = len(met) == len(self.asked)
        undoes = any(_FAILED.search(key(row[at])) for at in self.kinds)
        return Status(chosen, self._doubt(row, chosen, {at for at, _ in met}), undoes)

    def _doubt(self, row: list[str], chosen: bool, vouched: set[int]) -> str:
        failed = [at for at in self.verdicts + self.kinds if _FAILED.search(key(row[at]))]
        failed += [at for at in self.notes if not _NOTHING.fullmatch(key(row[at]))]
        for at in failed:
            if at not in vouched:
                return f"{shown(self.header[at])} is {shown(row[at])}, so it failed or was undone"
        said = [at for at in self.statuses if row[at]] or self.statuses
        for at in said if chosen and vouched.isdisjoint(self.statuses) else ():
            if not _EXISTS.fullmatch(key(row[at])):
                option = shown(f"{self.header[at]}={row[at]}")
                return f"its status may not mean that it happened; if it does, add --where {option}"
        return ""


def _condition(given: str, header: list[str]) -> tuple[int, str]:
    column, equals, value = given.partition("=")
    names = list(map(key, header))
    if not (equals and key(column)):
        raise UnusableFile(f"--where: {shown(given)} must be COLUMN=VALUE, such as Status=paid")
    if names.count(key(column)) != 1:
        near = [header[names.index(it)] for it in get_close_matches(key(column), names)]
        found = ", ".join(map(shown, near or header[:30]))
        raise UnusableFile(f"--where: the header must name {shown(column)}, once; it has {found}")
    return names.index(key(column)), value.strip().casefold()
