"""Effect types, which the host declares, and intents, which are requests made canonical."""

from collections.abc import Mapping
from dataclasses import dataclass
from decimal import Decimal
from enum import Enum
from typing import Annotated, Any, ClassVar, Self, TypeAlias, TypeVar, get_args

from msgspec import Struct
from pydantic import BaseModel, ConfigDict, ValidationError

from onceward.core import values
from onceward.core.declaration import Duration, seconds
from onceward.core.errors import ConfigError, InvalidEffect
from onceward.core.identity import Subject, clean_name, subject_of


class Role(Enum):
    IDENTITY = "identity"
    """Names the effect. Another value is another effect."""
    MATERIAL = "material"
    """What the effect does. Another value is a conflict."""
    WORDING = "wording"
    """Free text. Another value is a duplicate, and the first wording stands."""


T = TypeVar("T")
Identity: TypeAlias = Annotated[T, Role.IDENTITY]
Wording: TypeAlias = Annotated[T, Role.WORDING]


@dataclass(frozen=True)
class RateCap:
    """At most `sends` attempts in any period of length `per`, over all workers and scopes."""

    sends: int
    per: Duration

    def __post_init__(self) -> None:
        if self.sends < 1:
            raise ConfigError("rate_cap: sends must be at least 1")
        seconds("rate_cap.per", self.per)

    @property
    def period(self) -> float:
        return seconds("rate_cap.per", self.per)


@dataclass(frozen=True)
class EffectType:
    """What an `Effect` subclass declares. Fields go by their names on the wire."""

    name: str
    roles: Mapping[str, Role]
    identity: tuple[str, ...]
    decimals: frozenset[str]
    optional: frozenset[str]
    approval: bool
    rate_cap: RateCap | None


class Intent(Struct, frozen=True):
    """A valid request in canonical form."""

    subject: Subject
    payload: str
    digest: str
    material: dict[str, str]
    """A fingerprint for each material field, so that conflicts show without the payload."""


class Effect(BaseModel):
    """Subclass this to declare an effect type.

    ```python
    class Refund(Effect, name="refund.create"):
        order_id: Identity[str]
        amount: Decimal
        note: Wording[str] = ""
    ```

    With `approval=True` each effect waits for an operator. `rate_cap` limits sends.
    Invalid values raise `InvalidEffect`.
    """

    model_config = ConfigDict(extra="forbid", frozen=True, protected_namespaces=())
    __effect_type__: ClassVar[EffectType]

    def __init_subclass__(
        cls, name: str | None = None, approval: bool = False, rate_cap: RateCap | None = None
    ) -> None:
        super().__init_subclass__()

    @classmethod
    def __pydantic_init_subclass__(cls, **options: Any) -> None:
        if options.get("name") is not None:  # A class with no name only lends its fields.
            cls.__effect_type__ = _declare(cls, **options)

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
        for field, value in fields.items():
            values.check_value(values.check_text(field, field), value)
        return cls(**fields)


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
        subject_of(declared.name, scope, {field: fields[field] for field in declared.identity}),
        payload,
        values.digest(payload),
        {
            field: values.fingerprint(value)
            for field, value in fields.items()
            if declared.roles.get(field, Role.MATERIAL) is Role.MATERIAL
        },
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
    for field, value in fields.items():
        values.check_value(field, value)
    return fields


def _declare(
    model: type[Effect], name: str, approval: bool = False, rate_cap: RateCap | None = None
) -> EffectType:
    if not name or name != name.strip() or not name.isprintable():
        raise ConfigError(f"{model.__name__}: {name!r} is not a usable name for an effect type")
    fields = {info.alias or field: info for field, info in model.model_fields.items()}
    roles = {}
    for field, info in fields.items():
        # `Wording[str] | None` keeps its mark one level down.
        nested = [
            mark for part in get_args(info.annotation) for mark in getattr(part, "__metadata__", ())
        ]
        marks = [mark for mark in (*info.metadata, *nested) if isinstance(mark, Role)]
        roles[field] = marks[0] if marks else Role.MATERIAL
        if roles[field] is Role.IDENTITY and not info.is_required():
            raise ConfigError(f"{name}: the identity field {field} can't have a default")
    identity = tuple(sorted(field for field, role in roles.items() if role is Role.IDENTITY))
    if not identity:
        raise ConfigError(f"{name}: mark at least one field as Identity[...]")
    return EffectType(
        name=name,
        roles=roles,
        identity=identity,
        decimals=frozenset(f for f, info in fields.items() if _is_decimal(info.annotation)),
        optional=frozenset(f for f, info in fields.items() if info.default is None),
        approval=approval,
        rate_cap=rate_cap,
    )


def _is_decimal(annotation: object) -> bool:
    return annotation is Decimal or any(map(_is_decimal, get_args(annotation)))
