"""`${NAME}` in the configuration file, which comes from the environment and is a secret."""

import os
import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote

from onceward.destinations._http.templates import WithVariables
from onceward.destinations.secrets import note_variable

_VARIABLE = re.compile(r"\$\{(?:([A-Za-z_][A-Za-z0-9_]*)\})?")


@dataclass(frozen=True)
class Environment:
    placeholders: Collection[str] = ()
    """Where `amount` is one of these, "${amount}" in a template is a dollar sign and that field."""

    def in_text(self, text: str) -> str:
        return _VARIABLE.sub(lambda found: _value(found[1]), text)

    def in_url(self, url: str) -> str:
        def expand(found: re.Match[str]) -> str:
            value = _value(found[1])
            if "?" in url[: found.start()]:
                return quote(value, safe="")
            # Read as a placeholder, part of the value would be quoted in an error.
            return value.replace("{", "%7B").replace("}", "%7D")

        return _VARIABLE.sub(expand, url)

    def in_template(self, template: Any) -> Any:
        match template:
            case str():
                names = [it for it in _VARIABLE.findall(template) if it not in self.placeholders]
                if variables := {name: _value(name) for name in names if name}:
                    template = WithVariables(template)
                    template.variables = variables
            case dict():
                return {key: self.in_template(part) for key, part in template.items()}
            case list():
                return [self.in_template(part) for part in template]
        return template


def _value(name: str | None) -> str:
    if name is None:
        raise ValueError("write an environment variable as ${NAME}")
    if not (value := os.environ.get(name, "").strip()):
        raise ValueError(f"the environment variable {name} is unset or empty; set it")
    note_variable(value)
    return value
