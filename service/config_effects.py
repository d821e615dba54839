"""Effect types from `[effects.NAME]` tables."""

import keyword
import re
from decimal import Decimal
from types import new_class
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, Strict, StrictBool, StrictInt, StrictStr

from onceward.core.effects import Effect, RateCap, Role, type_of
from onceward.service.config_tables import (
    BOOLEAN,
    DURATION,
    INTEGER,
    NAMES,
    TABLE,
    TEXT,
    Table,
    suggest,
)


def _exact(value: object) -> object:
    if isinstance(value, bool | float):
        raise ValueError(f'must be a decimal such as "12.50", not a {type(value).__name__}')
    return value


def _from_digits(value: object) -> object:
    # `Effect` turns every identity into text before it is validated.
    return int(value) if isinstance(value, str) and re.fullmatch(r"-?[0-9]+", value) else value


_TYPES: dict[str, Any] = {
    "string": StrictStr,
    "integer": StrictInt,
    "decimal": Annotated[Decimal, BeforeValidator(_exact)],
    "boolean": StrictBool,
    "object": Annotated[dict[str, Any], Strict()],
    "array": Annotated[list[Any], Strict()],
}
_IDENTITIES: dict[str, Any] = {
    "string": StrictStr,
    "integer": Annotated[StrictInt, BeforeValidator(_from_digits)],
}
_DECLARED = {
    "fields": TABLE,
    "identity": NAMES,
    "wording": NAMES,
    "description": TEXT,
    "approval": BOOLEAN,
    "rate_cap": TABLE,
}


def effect_of(name: str, table: Table) -> type[Effect]:
    options = table.read({"destination": TEXT, "python": TEXT, **_DECLARED}, "destination")
    if "python" in options:
        return _imported(name, table)
    rate_cap = None
    if "rate_cap" in options:
        cap = table.table("rate_cap").read({"sends": INTEGER, "per": DURATION}, "sends", "per")
        with table.blamed():
            rate_cap = RateCap(**cap)
    namespace = {"__module__": __name__, "__doc__": options.get("description"), **_fields(table)}
    declared = {"name": name, "approval": options.get("approval", False), "rate_cap": rate_cap}
    title = "".join(word.title() for word in re.findall(r"[A-Za-z0-9]+", name)) or "Declared"
    with table.blamed():
        return new_class(title, (Effect,), declared, lambda body: body.update(namespace))


def _imported(name: str, table: Table) -> type[Effect]:
    if extra := table.data.keys() & _DECLARED.keys():
        raise table.error(min(extra), "the class named by `python` declares this; remove it")
    model = table.imported("python")
    if not (isinstance(model, type) and issubclass(model, Effect)):
        raise table.error("python", "must name a subclass of onceward.Effect")
    with table.blamed():
        own = type_of(model).name
    if own != name:
        raise table.error("python", f'the class is named {own}; call the table [effects."{own}"]')
    return model


def _roles(table: Table) -> dict[str, Role]:
    roles = dict.fromkeys(table.get("fields", TABLE), Role.MATERIAL)
    if not table.get("identity", NAMES):
        raise table.error("identity", "is empty; list the fields that name one effect")
    for role in (Role.IDENTITY, Role.WORDING):
        for field in table.data.get(role.value, ()):
            if field not in roles:
                raise table.error(role.value, f"{field} is not in fields; {suggest(field, roles)}")
            if roles[field] is not Role.MATERIAL:
                raise table.error(role.value, f"{field} is already in {roles[field].value}")
            roles[field] = role
    return roles


def _fields(table: Table) -> dict[str, Any]:
    fields, roles = table.table("fields"), _roles(table)
    annotations, defaults = {}, {}
    for index, (field, role) in enumerate(roles.items()):
        if not field or not field.isprintable():
            raise fields.error(field, "give the field a printable name")
        spelt = fields.get(field, TEXT)
        kind = spelt.removesuffix("?")
        if kind not in _TYPES:
            raise fields.error(field, f"{spelt!r} is not a type; {suggest(kind, _TYPES)}")
        if role is Role.IDENTITY and spelt not in _IDENTITIES:
            raise fields.error(field, 'is an identity, so it must be "string" or "integer"')
        base = (_IDENTITIES if role is Role.IDENTITY else _TYPES)[kind]
        attribute = field if _is_safe(field) else f"field_{index}"
        annotations[attribute] = Annotated[base if kind == spelt else base | None, role]
        defaults[attribute] = Field(... if kind == spelt else None, alias=field)
    return {"__annotations__": annotations, **defaults}


def _is_safe(field: str) -> bool:
    """Whether the name can be the attribute too, so a Python destination can say `effect.name`."""
    return (
        re.fullmatch(r"(?!model_|field_)[a-z][A-Za-z0-9_]*", field) is not None
        and not keyword.iskeyword(field)
        and not hasattr(Effect, field)
    )
