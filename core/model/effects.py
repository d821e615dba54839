"""Effect types, which the host declares, and intents, which are requests made canonical."""

import typing
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from enum import Enum
from functools import cached_property
from types import NoneType, UnionType
from typing import Annotated, Any, ClassVar, Self, TypeAlias, TypedDict, TypeVar, Unpack, get_args

from msgspec import Struct
from pydantic import BaseModel, ConfigDict, TypeAdapter, ValidationError

from onceward.core import values
from onceward.core.errors import ConfigError, InvalidEffect, OncewardError
from onceward.core.model.declaration import Declaration, Duration, seconds
from onceward.core.model.identity import CASELESS, Subject, clean_name, subject_by
from onceward.core.model.limits import Approval, Budget, RateCap


class Role(Enum):
    IDENTITY = "identity"
    """Names the effect. Another value is another effect."""
    MATERIAL = "material"
    """What the effect does. Another value is a conflict."""
    WORDING = "wording"
    """Free text. Another value is a duplicate, and the first wording stands."""


_ANY: TypeAdapter[Any] = TypeAdapter(Any)
T = TypeVar("T")
Identity: TypeAlias = Annotated[T, Role.IDENTITY]
Wording: TypeAlias = Annotated[T, Role.WORDING]


Caseless: TypeAlias = Annotated[str, "caseless"]
"""As `Identity[Caseless]`: spellings that differ only in case name one effect."""
Exact: TypeAlias = Annotated[str, "exact"]
"""As `Identity[Exact]`: values that look alike are different effects, and are not held."""


class TypeOptions(TypedDict, total=False):
    approval: bool | Approval
    rate_cap: RateCap | None
    budgets: Sequence[Budget]
    expires_after: Duration | None
    """An effect that has not been sent this long after it was accepted is cancelled."""


@dataclass(frozen=True)
class EffectType:
    """What an `Effect` subclass declares. Fields go by their names on the wire."""

    name: str
    model: type["Effect"]
    roles: Mapping[str, Role]
    identity: tuple[str, ...]
    kinds: Mapping[str, frozenset[Any]]
    """The classes that each field's annotation allows, `None` aside."""
    nullable: frozenset[str]
    required: frozenset[str]
    optional: frozenset[str]
    caseless: frozenset[str]
    exact: frozenset[str]
    approval: bool | Approval
    rate_cap: RateCap | None
    budgets: tuple[Budget, ...]
    expires_after: float | None

    @cached_property
    def identified_by(self) -> tuple[str, ...]:
        """As the ledger keeps it, and as `subject_by` takes it."""
        return tuple(field + CASELESS * (field in self.caseless) for field in self.identity)

    @cached_property
    def defaults(self) -> dict[str, str]:
        """The fingerprint that each field has when it is left out."""
        found = {}
        for name, info in self.model.model_fields.items():
            with suppress(Exception):  # From a user's factory, or a default that can't be stored.
                if not info.is_required():
                    default = _ANY.dump_python(info.get_default(call_default_factory=True))
                    found[info.alias or name] = values.fingerprint(default)
        return found

    @cached_property
    def decimals(self) -> frozenset[str]:
        return frozenset(field for field, kinds in self.kinds.items() if Decimal in kinds)


@dataclass(frozen=True)
class Route:
    """Where this process sends one effect type."""

    effect_type: EffectType
    destination: str
    declaration: Declaration
    quotes: bool = True
    """Whether the reasons that it gives may be in the provider's words."""

    def account(self, scope: str) -> str:
        if (account := self.declaration.account(scope)) is None:
            raise InvalidEffect(
                "scope", f"{self.destination} has no credentials for {scope[:80]!r}"
            )
        return account


class Intent(Struct, frozen=True, gc=False):
    """A valid request in canonical form."""

    subject: Subject
    payload: str
    digest: str
    material: dict[str, str]
    """A fingerprint for each material field, so that conflicts show without the payload."""
    defaults: dict[str, str]
    """Its type's, since a field that the type has gained is no conflict at its default."""


class Effect(BaseModel):
    """Subclass this to declare an effect type.

    ```python
    class Refund(Effect, name="refund.create"):
        order_id: Identity[str]
        amount: Decimal
        note: Wording[str] = ""
    ```

    It also takes `approval`, `budgets`, `rate_cap` and `expires_after`:
    see docs/reference/configuration.md.
    Invalid values raise `InvalidEffect`.
    """

    model_config = ConfigDict(extra="forbid", frozen=True, protected_namespaces=())
    __effect_type__: ClassVar[EffectType]

    def __init_subclass__(
        cls,
        name: str | None = None,
        approval: bool | Approval = False,
        rate_cap: RateCap | None = None,
        budgets: Sequence[Budget] = (),
        expires_after: Duration | None = None,
    ) -> None:
        super().__init_subclass__()

    @classmethod
    def __pydantic_init_subclass__(cls, **options: Any) -> None:
        if options.get("name") is not None:  # A class with no name only lends its fields.
            cls.__effect_type__ = _declare(cls, **options)
        elif given := [option for option, value in options.items() if value]:
            raise ConfigError(f"{cls.__name__}: {given[0]} is not inherited; give it with a name")

    def __init__(self, /, **fields: Any) -> None:
        declared = type_of(type(self))
        for field in declared.identity:
            if field in fields:
                fields[field] = clean_name(field, fields[field])
        try:
            super().__init__(**fields)
        except ValidationError as error:
            first = error.errors(include_input=False, include_url=False)[0]
            problem = first["msg"].removeprefix("Value error, ")
            if first["type"] == "extra_forbidden":
                problem = f"is not a field of {declared.name} ({', '.join(declared.roles)})"
            raise InvalidEffect(".".join(map(str, first["loc"])) or "fields", problem) from None

    @classmethod
    def from_fields(cls, fields: Mapping[str, Any]) -> Self:
        """Build one from untrusted data, whose limits are checked before anything walks it."""
        values.check_fields(fields)
        try:
            return cls(**fields)
        except OncewardError:
            raise
        except Exception as error:  # Its message could hold anything.
            raise InvalidEffect("fields", f"a validator raised {type(error).__name__}") from None


def type_of(model: type[Effect]) -> EffectType:
    declared: EffectType | None = model.__dict__.get("__effect_type__")
    if declared is None:
        name = model.__name__
        raise ConfigError(f'{name} needs a name: class {name}(Effect, name="thing.create")')
    return declared


def payload_of(effect: Effect) -> str:
    """The effect's fields as canonical JSON."""
    return values.encode_fields(_fields_of(effect))


def intent_of(effect: Effect, scope: object) -> Intent:
    declared = type_of(type(effect))
    fields = _fields_of(effect)
    payload = values.encode_fields(fields)
    return Intent(
        subject_by(declared.name, scope, declared.identified_by, fields),
        payload,
        values.digest(payload),
        {
            field: values.fingerprint(value)
            for field, value in fields.items()
            if declared.roles.get(field, Role.MATERIAL) is Role.MATERIAL
        },
        declared.defaults,
    )


def effect_id(effect: Effect, *, scope: str) -> str:
    """The id under which the ledger knows, or would know, this effect."""
    return intent_of(effect, scope).subject.effect_id


def _fields_of(effect: Effect) -> dict[str, Any]:
    # Leaving out unset optional fields lets a type gain one without old effects conflicting.
    optional = type_of(type(effect)).optional
    fields = {
        field: value
        for field, value in effect.model_dump(by_alias=True).items()
        if value is not None or field not in optional
    }
    values.check_fields(fields)
    return fields


def _declare(model: type[Effect], name: str, **options: Unpack[TypeOptions]) -> EffectType:
    approval, rate_cap = options.get("approval", False), options.get("rate_cap")
    budgets, expiry = options.get("budgets", ()), options.get("expires_after")
    if not name or name != name.strip() or not name.isprintable():
        raise ConfigError(f"{model.__name__}: {name!r} is not a usable name for an effect type")
    if not isinstance(approval, bool | Approval):
        raise ConfigError(
            f"{name}: approval must be True, False or an Approval, not {type(approval).__name__}"
        )
    if not (isinstance(budgets, list | tuple) and all(isinstance(it, Budget) for it in budgets)):
        raise ConfigError(f"{name}: budgets must be a list of Budget")
    if not isinstance(rate_cap, RateCap | None):
        raise ConfigError(f'{name}: rate_cap must be a RateCap, as in RateCap(100, "1h")')
    fields = {info.alias or field: info for field, info in model.model_fields.items()}
    roles, caseless, exact = {}, set(), set()
    for field, info in fields.items():
        # `Wording[str] | None` keeps its mark one level down.
        nested = [
            mark for part in get_args(info.annotation) for mark in getattr(part, "__metadata__", ())
        ]
        marks = [mark for mark in (*info.metadata, *nested) if isinstance(mark, Role)]
        roles[field] = marks[0] if marks else Role.MATERIAL
        if "caseless" in (*info.metadata, *nested):
            caseless.add(field)
        if "exact" in (*info.metadata, *nested):
            exact.add(field)
        if roles[field] is Role.IDENTITY and not info.is_required():
            raise ConfigError(f"{name}: the identity field {field} can't have a default")
    identity = tuple(sorted(field for field, role in roles.items() if role is Role.IDENTITY))
    if not identity:
        raise ConfigError(f"{name}: mark at least one field as Identity[...]")
    kinds = {field: kinds_of(info.annotation) for field, info in fields.items()}
    declared = EffectType(
        name=name,
        model=model,
        roles=roles,
        identity=identity,
        kinds={field: frozenset(each - {NoneType}) for field, each in kinds.items()},
        nullable=frozenset(field for field, each in kinds.items() if NoneType in each),
        required=frozenset(field for field, info in fields.items() if info.is_required()),
        optional=frozenset(f for f, info in fields.items() if info.default is None),
        approval=approval,
        rate_cap=rate_cap,
        caseless=frozenset(caseless),
        exact=frozenset(exact),
        budgets=tuple(budgets),
        expires_after=None if expiry is None else seconds(f"{name}: expires_after", expiry),
    )
    _check_limits(declared)
    return declared


def _check_limits(declared: EffectType) -> None:
    name, approval, budgets = declared.name, declared.approval, declared.budgets
    amounts = [("budgets.sum", it.sum) for it in budgets if it.sum is not None]
    amounts += [("approval.field", approval.field)] if isinstance(approval, Approval) else []
    for setting, field in (*amounts, *(("budgets.by", by) for it in budgets for by in it.by)):
        if field not in declared.roles:
            raise ConfigError(
                f"{name}: {setting}: {field} is not one of {', '.join(declared.roles)}"
            )
        if declared.roles[field] is Role.WORDING:
            raise ConfigError(f"{name}: {setting}: {field} is wording, which a caller may vary")
    for setting, field in amounts:
        if not declared.kinds[field] <= {int, float, Decimal, Any}:
            raise ConfigError(f"{name}: {setting}: {field} must be an integer or a decimal")
    if len({(it.sum, it.period, frozenset(it.by)) for it in budgets}) < len(budgets):
        raise ConfigError(f"{name}: budgets: two have the same sum, per and by; keep one")
    if loose := declared.caseless - {*declared.identity}:
        raise ConfigError(f"{name}: {min(loose)} is caseless, which only an identity field can be")
    if both := declared.exact & declared.caseless:
        raise ConfigError(f"{name}: {min(both)} can't be both exact and caseless")


def kinds_of(annotation: Any) -> set[Any]:
    origin, parts = typing.get_origin(annotation), get_args(annotation)
    if origin in (Annotated, typing.Union, UnionType):
        return {
            kind for part in parts[: 1 if origin is Annotated else None] for kind in kinds_of(part)
        }
    return {*map(type, parts)} if origin is typing.Literal else {origin or annotation}
