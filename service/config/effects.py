"""`[effects.NAME]`: an effect type, declared in the table or imported."""

import keyword
import re
from contextlib import suppress
from datetime import date, datetime
from decimal import Decimal
from types import new_class
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, PlainValidator, Strict
from pydantic_core import SchemaError

from onceward.core.model.constraints import Constraint
from onceward.core.model.effects import Caseless, Effect, Exact, Role, type_of
from onceward.core.model.limits import Approval, Budget, Number, RateCap, amount_of
from onceward.core.options import Mistake, Table, list_of, optional, required, suggest, within
from onceward.service.config import tables
from onceward.service.config.tables import Duration


def _exact(value: object) -> object:
    if isinstance(value, bool | float):
        raise ValueError(f'must be a decimal such as "12.50", not a {type(value).__name__}')
    return value


def _from_digits(value: object) -> object:
    # `Effect` turns every identity into text before it is validated.
    return int(value) if isinstance(value, str) and re.fullmatch(r"-?[0-9]+", value) else value


def _iso(kind: type[date], example: str) -> BeforeValidator:
    """Pydantic alone would take a number for seconds since 1970."""

    def read(value: object) -> object:
        with suppress(ValueError):
            found = kind.fromisoformat(value.strip()) if isinstance(value, str) else value
            if type(found) is kind and getattr(found, "tzinfo", True):
                return found
        raise ValueError(f"must be a {example}")

    return BeforeValidator(read)


_TYPES: dict[str, Any] = {
    "string": Annotated[str, Strict()],
    "caseless": Annotated[Caseless, Strict()],
    "exact": Annotated[Exact, Strict()],
    "integer": Annotated[int, Strict()],
    "date": Annotated[date, _iso(date, "date such as 2026-03-01")],
    "datetime": Annotated[
        datetime, _iso(datetime, "time with its zone, such as 2026-03-01T14:30Z")
    ],
    "decimal": Annotated[Decimal, BeforeValidator(_exact)],
    "boolean": Annotated[bool, Strict()],
    "object": Annotated[dict[str, Any], Strict()],
    "array": Annotated[list[Any], Strict()],
}
_IDENTITIES: dict[str, Any] = {
    **{kind: _TYPES[kind] for kind in ("string", "caseless", "exact", "date", "datetime")},
    "integer": Annotated[int, Strict(), BeforeValidator(_from_digits)],
}
_TEXTS = ("string", "caseless", "exact")
_CONSTRAINED_TYPES = {
    "pattern": _TEXTS,
    "choices": (*_TEXTS, "integer"),
    "minimum": ("integer", "decimal"),
    "maximum": ("integer", "decimal"),
}


def _known(spelt: str) -> str:
    if (kind := spelt.removesuffix("?")) not in _TYPES:
        raise ValueError(f"{spelt!r} is not a type; {suggest(kind, _TYPES)}")
    return spelt


_SPELLINGS: list[Any] = [*_TYPES, *(f"{kind}?" for kind in _TYPES)]
FieldType = Annotated[str, AfterValidator(_known), Field(json_schema_extra={"enum": _SPELLINGS})]
Names = Annotated[list[str], list_of(str, 'a list of field names, such as ["order_id"]')]


class FieldTable(Table):
    type: FieldType = required("The field's type.")
    description: str = optional("Shown to a model.")
    pattern: str = optional("A regular expression that the whole value must match.")
    choices: list[str | int] = optional("The only values allowed.")
    minimum: Number = optional("The least value allowed.")
    maximum: Number = optional("The greatest value allowed.")

    def constraints(self) -> list[Any]:
        """The annotations that refuse any other value."""
        self._check_keys_fit_the_type()
        if self.pattern == "":
            raise Mistake("pattern", "is empty")
        minimum, maximum = self._bound("minimum"), self._bound("maximum")
        if minimum and maximum and Decimal(minimum) > Decimal(maximum):
            raise Mistake("minimum", "is more than maximum")
        constraint = Constraint(
            self.choices, self.pattern and f"^(?:{self.pattern})$", minimum, maximum
        )
        try:
            # Alone too, since "a)|(b" would be taken once wrapped, and would escape the anchors.
            Constraint(pattern=self.pattern).problem("")
            constraint.problem("")
        except SchemaError:
            raise Mistake("pattern", "is not a regular expression that can be used") from None
        for choice in self.choices or ():
            if problem := constraint.problem(choice):
                raise Mistake("choices", f"{choice!r} {problem}")
        return [AfterValidator(constraint.checked), constraint]

    def _check_keys_fit_the_type(self) -> None:
        kind, given = self.type.removesuffix("?"), self.model_fields_set
        for key, kinds in _CONSTRAINED_TYPES.items():
            if key in given and kind not in kinds:
                raise Mistake(key, f"can't be set for a field of type {kind}")
        if "choices" in given and {*map(type, self.choices)} != {str if kind in _TEXTS else int}:
            raise Mistake("choices", f"must list at least one value, each of type {kind}")

    def _bound(self, key: str) -> str | None:
        if key not in self.model_fields_set:
            return None
        if not (bound := amount_of(getattr(self, key))).is_finite():
            raise Mistake(key, 'must be a number, such as 5 or "12.50"')
        return str(bound)


def _field(value: object) -> FieldTable:
    if isinstance(value, dict):
        return FieldTable.model_validate(value)
    return FieldTable.model_construct(type=_known(str(value)))


AnyField = Annotated[
    FieldTable, PlainValidator(_field, json_schema_input_type=FieldType | FieldTable)
]


class RateCapTable(Table):
    sends: int = required("The most sends in one period.")
    per: Duration = required('The period, such as "1m".')


class ApprovalTable(Table):
    field: str = required("A field that holds an amount.")
    over: Number = required("An effect waits for an operator if that field is greater.")


class BudgetTable(Table):
    limit: Number = required("The most in one period.")
    per: Duration = required('The period, such as "24h".')
    sum: str = optional("The field that is added up. Without it, effects are counted.")
    by: Names = optional("Each value of these fields has a budget of its own.")


def _approval(value: object) -> object:
    if not isinstance(value, bool | dict):
        raise ValueError('must be true, false or a table like { field = "amount", over = "500" }')
    return value if isinstance(value, bool) else ApprovalTable.model_validate(value)


class EffectTable(Table):
    destination: str = required("The name of a destination's table.")


class DeclaredTable(EffectTable):
    fields: dict[str, AnyField] = required('Each field and its type, as in { id = "string" }.')
    identity: Names = required('The fields that name one effect in a scope, such as ["id"].')
    wording: Names = optional("Fields that a duplicate may change.")
    description: str = optional("What the effect does.")
    approval: Annotated[
        bool | ApprovalTable, PlainValidator(_approval, json_schema_input_type=bool | ApprovalTable)
    ] = optional("Whether each effect waits for an operator, or those over an amount.")
    budgets: list[BudgetTable] = optional("Limits on what is sent in a period, for each scope.")
    expires_after: Duration = optional("An effect that is not sent in this time is cancelled.")
    rate_cap: RateCapTable = optional("A limit on sends, over all workers and scopes.")

    def build(self, name: str) -> type[Effect]:
        rate_cap = RateCap(**self.rate_cap.written()) if self.rate_cap else None
        over = self.approval
        declared = {
            "name": name,
            "approval": Approval(**over.written()) if isinstance(over, Table) else bool(over),
            "rate_cap": rate_cap,
            "budgets": [Budget(**each.written()) for each in self.budgets or ()],
            "expires_after": self.expires_after,
        }
        namespace = {"__module__": __name__, "__doc__": self.description, **self._attributes()}
        title = "".join(word.title() for word in re.findall(r"[A-Za-z0-9]+", name)) or "Declared"
        return new_class(title, (Effect,), declared, lambda body: body.update(namespace))

    def _roles(self) -> dict[str, Role]:
        roles = dict.fromkeys(self.fields, Role.MATERIAL)
        if not self.identity:
            raise Mistake("identity", "is empty; list the fields that name one effect")
        for role, names in ((Role.IDENTITY, self.identity), (Role.WORDING, self.wording or ())):
            for field in names:
                if field not in roles:
                    raise Mistake(role.value, f"{field} is not in fields; {suggest(field, roles)}")
                if roles[field] is not Role.MATERIAL:
                    raise Mistake(role.value, f"{field} is already in {roles[field].value}")
                roles[field] = role
        return roles

    def _attributes(self) -> dict[str, Any]:
        annotations, defaults = {}, {}
        for index, (field, role) in enumerate(self._roles().items()):
            if not field or not field.isprintable():
                raise Mistake("fields", field, "give the field a printable name")
            spelt = (table := self.fields[field]).type
            if role is Role.IDENTITY and spelt not in _IDENTITIES:
                problem = (
                    'is an identity, so it must be "string" or "integer", or another text or a date'
                )
                raise Mistake("fields", field, problem)
            kind = spelt.removesuffix("?")
            base = (_IDENTITIES if role is Role.IDENTITY else _TYPES)[kind]
            if table.model_fields_set - {"type", "description"}:
                with within("fields", field):
                    base = Annotated[base, *table.constraints()]
            attribute = field if _is_safe(field) else f"field_{index}"
            annotations[attribute] = Annotated[base if kind == spelt else base | None, role]
            defaults[attribute] = Field(
                ... if kind == spelt else None, alias=field, description=table.description
            )
        return {"__annotations__": annotations, **defaults}


class ImportedTable(EffectTable):
    python: tables.Imported = required('An Effect subclass with the same name, as "module:Class".')

    def build(self, name: str) -> type[Effect]:
        if not (isinstance(self.python, type) and issubclass(self.python, Effect)):
            raise Mistake("python", "must name a subclass of onceward.Effect")
        if (own := type_of(self.python).name) != name:
            raise Mistake("python", f'the class is named {own}; call the table [effects."{own}"]')
        return self.python


def effect_table(name: str, table: dict[str, Any]) -> DeclaredTable | ImportedTable:
    declared = DeclaredTable.model_fields.keys() - EffectTable.model_fields.keys()
    for key, inner in table.items():
        if isinstance(inner, dict) and "destination" not in table and key not in declared:
            raise Mistake(key, f'a name with a dot needs quotes: [effects."{name}.{key}"]')
        if "python" in table and key in declared:
            raise Mistake(key, "the class named by `python` declares this; remove it")
    return (ImportedTable if "python" in table else DeclaredTable).model_validate(table)


def _is_safe(field: str) -> bool:
    """Whether the name can be the attribute too, so a Python destination can say `effect.name`."""
    return (
        re.fullmatch(r"(?!model_|field_)[a-z][A-Za-z0-9_]*", field) is not None
        and not keyword.iskeyword(field)
        and not hasattr(Effect, field)
    )
