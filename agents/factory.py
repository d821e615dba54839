"""`effect_tool`, which builds a tool from an effect type and what the host binds and allows."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from decimal import Decimal
from functools import lru_cache
from typing import Any

from pydantic import BaseModel, ValidationError, field_validator
from temporalio import workflow

from onceward.agents import schemas
from onceward.agents.tools import RATIONALE, EffectTool, tool_name
from onceward.core import values
from onceward.core.errors import ConfigError, InvalidEffect, OncewardError
from onceward.core.model.constraints import Constraint
from onceward.core.model.effects import Effect, EffectType, type_of
from onceward.core.model.identity import clean_name

_ONCE = "This can't be undone. It happens at most once, however often you call it."


def effect_tool(
    model: type[Effect],
    *,
    scope: str,
    bind: Mapping[str, Any] | None = None,
    choices: Mapping[str, Iterable[Any]] | None = None,
    name: str | None = None,
    description: str | None = None,
    strict: bool = False,
) -> EffectTool:
    """A tool for one effect type. The model neither sees nor sets the scope or a bound field.

    `choices` limits a field to some values. `strict` makes the schema fit OpenAI's strict mode.
    """
    declared, bound, chosen = type_of(model), dict(bind or {}), dict(choices or {})
    if unknown := bound.keys() - declared.roles.keys():
        raise ConfigError(f"bind: {min(unknown)} is not a field of {declared.name}")
    for field in bound.keys() & set(declared.identity):
        bound[field] = clean_name(field, bound[field])
    fixed, schema = _fixed(declared, bound), model.model_json_schema()
    shown = {field: part for field, part in schema["properties"].items() if field not in bound}
    if unknown := chosen.keys() - shown.keys():
        raise ConfigError(f"choices: {min(unknown)} is bound, or is not a field of {declared.name}")
    definitions, properties, constraints = schema.get("$defs", {}), {}, {}
    for field, part in shown.items():
        constraint, nullable = Constraint.of(part, definitions), field in declared.nullable
        if field in chosen:
            constraint = replace(constraint, choices=_choices(declared, field, chosen[field]))
            nullable = None in (constraint.choices or ())
            part = {key: value for key, value in part.items() if key != "default"}
        if constraint.schema():
            numeric = field not in declared.identity and declared.kinds[field] <= {Decimal, float}
            constraints[field] = replace(constraint, numeric=numeric)
        properties[field] = schemas.described(declared, field, part, constraint, nullable)
    if takes_rationale := RATIONALE not in declared.roles:
        properties[RATIONALE] = {"type": "string", "description": "Why, for the audit record."}
    required = [field for field in shown if field in declared.required or field in chosen]
    omissible = [it for it in properties if strict and it not in (*required, *declared.nullable)]
    properties |= {it: {"anyOf": [properties[it], {"type": "null"}]} for it in omissible}
    parameters = schemas.whole(properties, required, definitions)
    return EffectTool(
        name=name or tool_name(declared.name),
        description=f"{description or schema.get('description') or declared.name}\n{_ONCE}",
        parameters=schemas.strictly(parameters, declared.name) if strict else parameters,
        effect_type=declared.name,
        scope=clean_name("scope", scope),
        bound=values.encode_fields(bound),
        identity=list(declared.identity),
        takes_rationale=takes_rationale,
        fixed=fixed,
        constraints=constraints,
        omissible=omissible,
        chosen=[*chosen],
    )


def _fixed(declared: EffectType, bound: Mapping[str, Any]) -> dict[str, str]:
    """The bound part of the identity, as the ledger spells it."""
    try:
        meant = _normalised(declared, bound)
    except InvalidEffect:
        # A run that began before bindings were checked has already made this tool.
        if not workflow.in_workflow() or workflow.patched("onceward-binding"):
            raise
        return {}
    fixed = {it: clean_name(it, meant[it]) for it in declared.identity if it in bound}
    folded = {it: clean_name(it, fixed[it].casefold()) for it in declared.caseless & fixed.keys()}
    return fixed | folded


def _choices(declared: EffectType, field: str, allowed: Iterable[Any]) -> list[Any]:
    listed = [*allowed] if isinstance(allowed, Iterable) and not isinstance(allowed, str) else []
    if not listed:
        raise ConfigError(f"choices: {field} needs a list of at least one value")
    if field in declared.identity and int not in declared.kinds[field]:
        listed = [clean_name(field, each) for each in listed]
    for each in listed:
        _normalised(declared, {field: each})
    if field in declared.decimals:
        return [None if each is None else str(each) for each in listed]
    return list(values.plain(values.dumps(listed)))


def _normalised(declared: EffectType, given: Mapping[str, Any]) -> dict[str, Any]:
    """Some fields as the type's validators leave them. A bad one is the host's mistake."""
    seen: dict[str, Any] = {}
    watching = _watching(declared.model)
    received = values.loads(values.encode_fields(given))  # As a worker will see them.
    try:
        watching.__pydantic_validator__.validate_python(
            received, self_instance=watching.__new__(watching), context=seen
        )
    except ValidationError as error:
        for each in error.errors():
            if each["loc"] and each["loc"][0] in given:
                problem = each["msg"].removeprefix("Value error, ")
                raise InvalidEffect(str(each["loc"][0]), problem) from None
    except OncewardError:
        raise
    except Exception:  # A validator that needs the other fields, which only a call will have.
        pass
    return {field: seen.get(field, value) for field, value in given.items()}


# Bounded, since Temporal's sandbox defines a class anew for each run.
@lru_cache(maxsize=256)
def _watching(model: type[Effect]) -> type[BaseModel]:
    def note(value: Any, info: Any) -> Any:
        info.context[model.model_fields[info.field_name].alias or info.field_name] = value
        return value

    namespace = {"__module__": __name__, "_note": field_validator("*")(note)}
    return type(model.__name__, (model,), namespace)
