"""The kinds of value that only a configuration file has."""

import importlib
import operator
from functools import reduce
from typing import Annotated, Any

import pydantic
from pydantic import PlainValidator

from onceward.core.model.declaration import IN_SECONDS
from onceward.core.options import Table, suggest


def described_by(*models: type[Table]) -> pydantic.BeforeValidator:
    """For the schema of a table whose model is chosen later, by one of its keys."""
    any_of: Any = reduce(operator.or_, models)
    return pydantic.BeforeValidator(lambda table: table, json_schema_input_type=any_of)


def _imported(name: object) -> object:
    module, _, attribute = str(name).partition(":")
    if not (isinstance(name, str) and module and attribute):
        raise ValueError('write it as "module:name"')
    try:
        found = importlib.import_module(module)
    except Exception as error:
        raise ValueError(
            f"can't import {module} ({type(error).__name__}: {error}); "
            "it must be installed or beside this file, and run without error"
        ) from None
    if not hasattr(found, attribute):
        public = [each for each in vars(found) if not each.startswith("_")]
        raise ValueError(f"{module} has no {attribute}; {suggest(attribute, public)}")
    return getattr(found, attribute)


Duration = Annotated[float, IN_SECONDS]
Imported = Annotated[object, PlainValidator(_imported, json_schema_input_type=str)]
