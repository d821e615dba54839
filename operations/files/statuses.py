"""Whether a row of an export says that its object exists."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from difflib import get_close_matches

from onceward.operations.files.reader import UnusableFile, folded, quoted

# Headings and cells are matched as `folded` spells them.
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


class StatusColumns:
    """The columns of a header that say how a row ended, and those that `--where` names."""

    def __init__(
        self, header: Sequence[str], data_columns: Collection[int | None], where: Sequence[str]
    ) -> None:
        """`data_columns` hold the caller's data, and say nothing of an outcome."""
        self._header = header
        self._conditions = {given: _condition(given, header) for given in where}
        self._ever_met: set[tuple[int, str]] = set()
        self._where_columns = {at for at, _ in self._conditions.values()}
        names = list(map(folded, header))
        others = {at: name for at, name in enumerate(names) if at not in data_columns}
        # Beside a status or an address, a state is a part of a country.
        region = "state" if re.search("status|city|zip|country", " ".join(names)) else None
        self._statuses = [at for at, it in others.items() if _STATUS.fullmatch(it) and it != region]
        self._kinds = [at for at, name in others.items() if _KIND.search(name)]
        self._verdicts = [at for at, name in others.items() if _VERDICT.search(name)]
        self._failure_notes = [at for at, name in others.items() if _FAILURE_NOTE.fullmatch(name)]
        self.positions = {*self._statuses, *self._where_columns}
        """The columns that are there only to say how each row ended."""

    @property
    def unmatched(self) -> list[str]:
        """Those of `where` that no row has had."""
        return [given for given, it in self._conditions.items() if it not in self._ever_met]

    def read(self, cells: list[str]) -> Status:
        found = {(at, cells[at].casefold()) for at in self._where_columns}
        met = found & {*self._conditions.values()}
        self._ever_met |= met
        chosen = len(met) == len(self._where_columns)
        # A value that `--where` names is taken to mean done.
        accepted = {at for at, _ in met}
        doubt = self._failure(cells, accepted)
        if not doubt and chosen and accepted.isdisjoint(self._statuses):
            doubt = self._unknown_status(cells)
        undoes = any(_FAILED.search(folded(cells[at])) for at in self._kinds)
        return Status(chosen, doubt, undoes)

    def _failure(self, cells: list[str], accepted: set[int]) -> str:
        worded = self._statuses + self._verdicts + self._kinds
        failed = [at for at in worded if _FAILED.search(folded(cells[at]))]
        failed += [at for at in self._failure_notes if not _NOTHING.fullmatch(folded(cells[at]))]
        for at in failed:
            if at not in accepted:
                heading, cell = quoted(self._header[at]), quoted(cells[at])
                return f"{heading} is {cell}, so it failed or was undone"
        return ""

    def _unknown_status(self, cells: list[str]) -> str:
        filled = [at for at in self._statuses if cells[at]]
        for at in filled or self._statuses:
            if not _EXISTS.fullmatch(folded(cells[at])):
                option = quoted(f"{self._header[at]}={cells[at]}")
                return f"its status may not mean that it happened; if it does, add --where {option}"
        return ""


def _condition(given: str, header: Sequence[str]) -> tuple[int, str]:
    column, equals, value = given.partition("=")
    names = list(map(folded, header))
    if not (equals and folded(column)):
        raise UnusableFile(f"--where: {quoted(given)} must be COLUMN=VALUE, such as Status=paid")
    if names.count(folded(column)) != 1:
        near = [header[names.index(it)] for it in get_close_matches(folded(column), names)]
        found = ", ".join(map(quoted, near or header[:30]))
        raise UnusableFile(f"--where: the header must name {quoted(column)}, once; it has {found}")
    return names.index(folded(column)), value.strip().casefold()
