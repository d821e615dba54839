"""Keeping credentials out of what is stored: providers quote them back in errors."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any
from urllib.parse import quote

_SENSITIVE = re.compile(r"auth|token|secret|cookie|passw|sign|api-?key|-key$", re.IGNORECASE)
# Hiding anything shorter would garble ordinary words, and protect nothing.
_SHORTEST = 4


class Secrets:
    def __init__(self, secrets: Iterable[str]) -> None:
        forms = {
            form
            for secret in secrets
            if len(secret) >= _SHORTEST
            for form in (
                secret,
                quote(secret, safe=""),
                json.dumps(secret)[1:-1],
                secret.replace("/", "\\/"),
            )
        }
        self._forms = sorted(forms, key=len, reverse=True)

    @classmethod
    def of_headers(cls, headers: Mapping[str, str], others: Iterable[str] = ()) -> "Secrets":
        sensitive = [value for name, value in headers.items() if _SENSITIVE.search(name)]
        return cls([*others, *(value.strip().split(" ", 1)[-1] for value in sensitive)])

    def scrub(self, text: str) -> str:
        for form in self._forms:
            text = text.replace(form, "[secret]")
        return text

    def scrub_json(self, value: Any) -> Any:
        if not self._forms:
            return value
        match value:
            case str():
                return self.scrub(value)
            case dict():
                return {self.scrub(key): self.scrub_json(item) for key, item in value.items()}
            case list():
                return [self.scrub_json(item) for item in value]
            case _:
                return value
