"""What a model is shown of an effect type."""

from collections.abc import Iterator
from typing import Any

from onceward.core.errors import ConfigError
from onceward.core.model.constraints import Constraint
from onceward.core.model.effects import EffectType, Role

_ROLES = {
    Role.IDENTITY: "Names the action. Use the real value, and never make one up.",
    Role.MATERIAL: "",
    Role.WORDING: "Free text.",
}


def described(
    declared: EffectType, field: str, schema: dict[str, Any], constraint: Constraint, nullable: bool
) -> dict[str, Any]:
    hints = [schema.get("description", ""), _ROLES[declared.roles[field]]]
    if field in declared.decimals:
        # Asked for as text, since tool frameworks read numbers as floats.
        bounds = f" It must be {constraint.range}." if constraint.range else ""
        hints.append(f'A decimal number, such as "180.00".{bounds}')
        schema = {"type": ["string", "null"] if nullable else "string"}
    if constraint.choices is not None:
        listed = [each for each in constraint.choices if each is not None]
        schema = schema | {"enum": [*listed, *[None] * nullable]}
    kept = {key: value for key, value in schema.items() if key not in ("title", "description")}
    return {**kept, "description": " ".join(filter(None, hints))} if any(hints) else kept


def whole(
    properties: dict[str, Any], required: list[str], definitions: dict[str, Any]
) -> dict[str, Any]:
    """A tool's schema, without the definitions that only bound fields use."""
    used, wanted = {}, [*_references(properties)]
    while wanted:
        if (name := wanted.pop()) in definitions and name not in used:
            used[name] = definitions[name]
            wanted += _references(used[name])
    schema = {"type": "object", "properties": properties, "required": required}
    return {**schema, "additionalProperties": False, **({"$defs": used} if used else {})}


def _references(part: Any) -> Iterator[str]:
    if isinstance(part, dict):
        if isinstance(target := part.get("$ref"), str):
            yield target.rpartition("/")[2]
        part = [*part.values()]
    for each in part if isinstance(part, list) else ():
        yield from _references(each)


def strictly(schema: Any, path: str) -> Any:
    """For OpenAI's strict mode, in which every key is given, and null stands for one left out."""
    if isinstance(schema, list):
        return [strictly(each, path) for each in schema]
    if "oneOf" in schema:  # A tagged union, whose tags keep its members apart anyway.
        kept = {key: it for key, it in schema.items() if key not in ("oneOf", "discriminator")}
        schema = kept | {"anyOf": schema["oneOf"]}
    if not any(key in schema for key in ("type", "anyOf", "$ref", "enum", "const")) or (
        schema.get("type") == "object" and "properties" not in schema
    ):
        raise ConfigError(
            f"{path}: strict mode can't describe a free-form value; bind it, or declare its fields"
        )
    found = {key: value for key, value in schema.items() if key != "default"}
    if "$ref" in found and len(found) > 1:  # A reference must stand alone.
        found["anyOf"] = [{"$ref": found.pop("$ref")}]
    for key in found.keys() & {"items", "prefixItems", "anyOf"}:
        found[key] = strictly(found[key], path)
    for key in found.keys() & {"properties", "$defs"}:
        found[key] = {name: strictly(it, f"{path}.{name}") for name, it in found[key].items()}
    if "properties" in found:
        found |= {"required": [*found["properties"]], "additionalProperties": False}
    return found
