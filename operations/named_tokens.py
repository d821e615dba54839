"""Creating, listing and revoking named tokens."""

from msgspec.structs import replace

from onceward.core.errors import Forbidden, InvalidEffect
from onceward.core.model.callers import Signature
from onceward.core.model.identity import clean_name
from onceward.core.model.principals import Principal, maker_of
from onceward.ledger import tokens
from onceward.operations.operator import Operator


async def create(
    operator: Operator, wanted: Principal, life: float | None
) -> tuple[str, Principal]:
    """One that a named token makes is named after it, and can do no more than it."""
    maker, wanted = operator.principal, wanted.checked()
    if "/" in (wanted.name or ""):
        raise InvalidEffect("name", "can't hold a /")
    # Inherited types would pass for named ones, which are served without a bound field.
    if wanted.bind and maker.types and not wanted.types:
        raise InvalidEffect("types", "must be given with bind, since your own are limited")
    if maker.name:
        name = clean_name("name", f"{maker.name}/{wanted.name}")
        types = wanted.types or maker.types
        wanted = replace(wanted, name=name, scopes=wanted.scopes or maker.scopes, types=types)
    if not (all(map(maker.has_scope, wanted.scopes)) and all(map(maker.has_type, wanted.types))):
        raise Forbidden("a token can't make one with wider limits than its own")
    return await operator.ledger.run(tokens.create, wanted, life)


async def list_all(operator: Operator) -> list[Principal]:
    return await operator.ledger.read(tokens.listed)


async def revoke(operator: Operator, name: str, by: Signature) -> Principal:
    name, maker = clean_name("name", name), operator.principal.name
    if maker and maker_of(name) != maker:
        raise Forbidden("a named token can revoke only itself and those that it made")
    return await operator.ledger.run(tokens.revoke, name, by)
