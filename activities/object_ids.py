"""A `once` function's bare result doubles as its object's id, which no codec covers."""

from collections.abc import Collection, Sequence
from typing import TypeVar

from msgspec.structs import replace

from onceward.core.model.answers import Match, Ok
from onceward.core.model.identity import salted_id
from onceward.ledger import Ledger, facts, search

Made = TypeVar("Made", Ok, Match)


async def salted(ledger: Ledger, destination: str, salt: str, made: Sequence[Made]) -> list[Made]:
    """One that the ledger has from before the codec stays as it is, or it would look new."""
    bare = {it.id for it in made if salt and it.bare and it.id}
    new = bare - (await ledger.read(search.claimants, destination, bare)).keys() if bare else bare
    return [replace(it, id=salted_id(it.id, salt)) if it.id in new else it for it in made]


async def as_stored(ledger: Ledger, destination: str, ids: Collection[str]) -> dict[str, str]:
    """Of the ids that a person or a file gives, those that the ledger knows only salted."""
    # A `once` function is its own destination, under the name of its type.
    if not ids or await ledger.read(facts.result_schema, destination) is None:
        return {}
    if not (salt := await ledger.salt(destination)):
        return {}
    spelt = {it: salted_id(it, salt) for it in ids}
    known = await ledger.read(search.claimants, destination, spelt.values())
    return {given: it for given, it in spelt.items() if it in known}
