"""The watermarks that one process holds the ledger to."""

import secrets
from collections.abc import Awaitable, Callable

from sqlalchemy import Connection, bindparam, delete

from onceward.core.errors import SendsHeld
from onceward.core.protocol import watermarks
from onceward.core.protocol.watermarks import FLOOR, PREFIX, USED, Watermarks
from onceward.ledger import facts
from onceward.ledger.database import Database
from onceward.ledger.tables import FactRow


class KnownWatermarks:
    def __init__(self) -> None:
        self.name = PREFIX + secrets.token_hex(8)
        self.own: Watermarks = {}
        """As of this process's latest confirmed commit."""
        self.learnt: Watermarks = {}
        """From the ledger, and from Temporal's copy."""
        self.copies: list[Callable[[], Awaitable[Watermarks]]] = []
        """Ways to read that copy. Each raises `SendsHeld` if it can't."""
        self.checked: object = None
        """The connection to the database for which that copy was last read."""
        self.uncopied: str | None = None
        """Why the copy has fallen behind, if it has."""
        self._unread = "Temporal's copy of the ledger's watermarks has not been read yet"

    @property
    def all(self) -> Watermarks:
        return {**self.learnt, **self.own}

    def learn(self, *copies: Watermarks) -> None:
        self.learnt = watermarks.merged(self.learnt, *copies)

    def must_consult(self, epoch: object) -> bool:
        return bool(self.copies) and self.checked != epoch

    async def consult(self, epoch: object) -> bool:
        try:
            if self.copies:
                self.learn(await self.copies[-1]())
                self.checked = epoch
        except SendsHeld as error:
            self._unread = str(error)
        return self.checked == epoch

    def why_held(self, epoch: object) -> str | None:
        """Why nothing may be claimed: a restore could go unnoticed."""
        return self._unread if self.must_consult(epoch) else self.uncopied


def newest(connection: Connection) -> Watermarks:
    found = facts.starting(connection, PREFIX, watermarks.KEPT) | facts.starting(connection, USED)
    return {name: float(at) for name, at in found.items()}


def held(connection: Connection) -> Watermarks:
    return {name: float(at) for name, at in facts.starting(connection, PREFIX).items()}


def trim(database: Database) -> None:
    """Every process that ever sent has left a watermark. One row stands for all but the newest."""
    with database.engine.connect() as connection:
        if not watermarks.oldest(held(connection)):
            return
    with database.writing([FLOOR]) as (connection, _):
        if old := watermarks.oldest(found := held(connection)):
            floor = max(found.get(FLOOR, 0), *old.values())
            facts.put(connection, database, FLOOR, repr(floor))
            # By value too, since its process may be moving it at this moment.
            same = delete(FactRow).filter_by(name=bindparam("n"), value=bindparam("v"))
            connection.execute(same, [{"n": name, "v": repr(at)} for name, at in old.items()])
