"""Everything that a program outside this repository can name, found by introspection.

A survey maps each thing to its facts. For a call, `0:name` is a positional parameter and `name` is
a keyword. A fact that starts with `!` is something that the caller must supply.
"""

import ast
import dataclasses
import enum
import inspect
import json
import pkgutil
import re
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import Unpack, get_args, get_origin, is_typeddict

import msgspec
import typer
from fastapi import APIRouter
from prometheus_client.parser import text_string_to_metric_families

import onceward
from onceward.cli.main import app
from onceward.core.messages import WAKE
from onceward.core.model.events import Event
from onceward.service.api import build_app
from onceward.service.runtime.metrics import Metrics
from tests.upgrade.declared import routes

ROOT = Path(onceward.__file__).parent
PROTOCOLS = ("__aenter__", "__aexit__", "__enter__", "__exit__", "__call__", "__init_subclass__")


async def survey(scratch, *, imported=True):
    """With `imported`, a name counts as a module's own wherever it is defined."""
    found = [*python(imported), *commands("onceward", typer.main.get_command(app))]
    found += [*api(), *console(), *events(), *temporal(), *variables(), *await metrics(scratch)]
    return {thing: list(dict.fromkeys(facts)) for thing, facts in found}


# Only a workflow of our own called it, and that lives for three seconds.
RETIRED = {"activity onceward.which"}


def broken(released, today):
    """What a program written against `released` could trip over. Additions are fine."""
    problems = [f"{thing} is gone" for thing in released.keys() - today.keys() - RETIRED]
    for thing in released.keys() & today.keys():
        was, now = set(released[thing]), set(today[thing])
        problems += [f"{thing} lost {fact}" for fact in was - now if not fact.startswith("!")]
        problems += [f"{thing} now needs {fact[1:]}" for fact in now - was if fact.startswith("!")]
    return sorted(problems)


def dumps(found):
    lines = [f" {json.dumps(thing)}: {json.dumps(facts)}" for thing, facts in sorted(found.items())]
    return "{\n" + ",\n".join(lines) + "\n}"


def modules_in(package):
    top = import_module(package)
    inner = pkgutil.walk_packages(top.__path__, f"{package}.")
    return [top, *(import_module(each.name) for each in inner)]


def python(imported):
    modules = [import_module(name) for name in ("onceward", "onceward.agents", "onceward.client")]
    for module in [*modules, *modules_in("onceward.testing"), *modules_in("onceward.local")]:
        for name in getattr(module, "__all__", None) or names_in(module, imported):
            yield from described(f"python {module.__name__}:{name}", getattr(module, name))


def names_in(module, imported):
    tree = ast.parse(inspect.getsource(module))
    borrowed = {
        alias.asname or alias.name.partition(".")[0]
        for node in ast.walk(tree)
        if isinstance(node, ast.Import | ast.ImportFrom) and not imported
        for alias in node.names
    }
    return [
        name
        for name, value in vars(module).items()
        if not (name.startswith("_") or name in borrowed or inspect.ismodule(value))
    ]


def described(label, thing):
    if not inspect.isclass(thing):
        yield label, call(thing) if inspect.isroutine(thing) else []
        return
    ours = [base for base in thing.__mro__ if base.__module__.startswith("onceward")]
    facts = [f"is {base.__name__}" for base in thing.__mro__[1:] if base.__name__.endswith("Error")]
    if issubclass(thing, enum.Enum):
        facts += [f".{member.name}={member.value}" for member in thing]
    elif dataclasses.is_dataclass(thing):
        facts += [*call(thing), *(f".{field.name}" for field in dataclasses.fields(thing))]
    elif issubclass(thing, msgspec.Struct):
        facts += [*call(thing), *(f".{field}" for field in thing.__struct_fields__)]
    elif is_typeddict(thing):
        facts += thing.__annotations__
    elif any("__init__" in vars(base) for base in ours):
        facts += call(thing)
    for name in sorted({name for base in ours for name in vars(base)}):
        if name in PROTOCOLS or not name.startswith("_"):
            member = getattr(thing, name, None)
            if isinstance(member, property | cached_property):
                facts.append(f".{name}")
            elif inspect.isroutine(member):
                yield f"{label}.{name}", call(member)
    yield label, facts


def call(function):
    facts = ["async"] if inspect.iscoroutinefunction(function) else []
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # It is written in C.
        return facts
    for position, each in enumerate(each for each in parameters if each.name != "self"):
        if each.kind is each.VAR_POSITIONAL:
            facts.append("*")
        elif each.kind is each.VAR_KEYWORD:
            typed = get_origin(each.annotation) is Unpack
            facts += get_args(each.annotation)[0].__annotations__ if typed else ["**"]
        else:
            if each.kind is not each.KEYWORD_ONLY:
                facts.append(f"{position}:{each.name}")
            if each.kind is not each.POSITIONAL_ONLY:
                facts.append(each.name)
            if each.default is each.empty:
                facts.append(f"!{each.name}")
    return facts


def commands(name, command):
    facts = []
    arguments = [each for each in command.params if each.param_type_name == "argument"]
    for each in command.params:
        label = f"argument {arguments.index(each)}" if each in arguments else each.opts[0]
        facts += [label] if each in arguments else [*each.opts, *each.secondary_opts]
        facts += [f"{label}={choice}" for choice in choices(each.type_descriptor.annotation)]
        if each not in arguments:
            facts.append(f"{label} alone" if each.is_flag else f"{label} VALUE")
        if each.multiple or each.nargs == -1:
            facts.append(f"{label} repeats")
        if each.required:
            facts.append(f"!{label}")
    yield f"command {name}", facts
    for word, inner in getattr(command, "commands", {}).items():
        yield from commands(f"{name} {word}", inner)


def choices(annotation):
    if isinstance(annotation, enum.EnumType):
        return [member.value for member in annotation]
    return [choice for inner in get_args(annotation) for choice in choices(inner)]


def fields(schema, document, path):
    """The paths in a JSON Schema, with the values of each enumeration."""
    if "$ref" in schema:
        target = document
        for step in schema["$ref"].split("/")[1:]:
            target = target[step]
        schema = target
    properties = dict(schema.get("properties", {}))
    for tag in ("kind", "type"):  # The members of a tagged union are told apart by their tag.
        if len(values := properties.get(tag, {}).get("enum", ())) == 1:
            path = f"{path}[{values[0]}]"
            yield path
    yield from (f"{path}={value}" for value in schema.get("enum", ()))
    for inner in [*schema.get("anyOf", ()), *schema.get("oneOf", ()), schema.get("items")]:
        if inner:
            yield from fields(inner, document, path)
    for name, inner in properties.items():
        yield f"{path}.{name}"
        yield from fields(inner, document, f"{path}.{name}")


def api():
    document = build_app(None, None).openapi()
    for path, methods in document["paths"].items():
        for method, operation in methods.items():
            facts = []
            for each in operation.get("parameters", ()):
                label = f"{each['in']} {each['name']}"
                facts += [label, *fields(each["schema"], document, label)]
                facts += [f"!{label}"] if each.get("required") else []
            for content in operation.get("requestBody", {}).get("content", {}).values():
                schema = content.get("schema", {})
                facts += fields(schema, document, "body")
                named = document["components"]["schemas"].get(schema.get("$ref", "").split("/")[-1])
                facts += [f"!body.{name}" for name in (named or schema).get("required", ())]
            for status, reply in operation["responses"].items():
                for content in reply.get("content", {}).values() if status < "300" else ():
                    facts += fields(content.get("schema", {}), document, "reply")
            yield f"api {method.upper()} {path}", facts


def console():
    for module in modules_in("onceward.service.console"):
        for router in (each for each in vars(module).values() if isinstance(each, APIRouter)):
            for route in router.routes:
                yield from ((f"console {method} {route.path}", []) for method in route.methods)
    # The console reads its forms and queries by hand, so their fields are found in its pages.
    pages = "".join(path.read_text("utf-8") for path in (ROOT / "service/console").rglob("*.html"))
    named = re.findall(r'<(?:input|select|textarea|button)\b[^>]*?\bname="(\w+)"', pages)
    named += re.findall(r'select\("(\w+)"', pages)
    named += re.findall(r"(\w+)=", " ".join(re.findall(r"hidden\((.*?)\)", pages)))
    yield "console fields", sorted(named)


def events():
    for event in get_args(Event):
        document = msgspec.json.schema(event)
        required = [f"!{each.name}" for each in msgspec.structs.fields(event) if each.required]
        tag = event.__struct_config__.tag
        paths = [each.removeprefix(f"[{tag}]") for each in fields(document, document, "")]
        yield f"event {tag}", [*filter(None, paths), *required]


def temporal():
    yield f"signal {WAKE}", []
    for package in ("workflows", "activities", "agents"):
        for module in modules_in(f"onceward.{package}"):
            things = list(vars(module).values())
            things += [each for c in filter(inspect.isclass, things) for each in vars(c).values()]
            for thing in things:
                if flow := getattr(thing, "__temporal_workflow_definition", None):
                    yield f"workflow {flow.name}", [f"query {name}" for name in flow.queries]
                if step := getattr(thing, "__temporal_activity_definition", None):
                    yield f"activity {step.name}", []


def variables():
    """The demonstrations only set these, so they don't count."""
    for path in ROOT.rglob("*.py"):
        if path.relative_to(ROOT).parts[0] not in ("contrast", "cli"):
            for name in re.findall(r'"(ONCEWARD_[A-Z_]+)"', path.read_text("utf-8")):
                yield f"variable {name}", []


async def metrics(scratch):
    engine = onceward.Onceward(f"sqlite:///{scratch}/survey.db", routes("http://127.0.0.1")).engine
    await engine.open()
    text = await Metrics(engine).render()
    await engine.close()
    return [
        (f"metric {family.name}", [family.type, *(k for s in family.samples for k in s.labels)])
        for family in text_string_to_metric_families(text.decode())
        if not family.name.endswith("_created")
    ]
