"""A guarded activity's result in the ledger, whole, as the client's data converter writes it.

| Stored as | Holds |
|---|---|
| `{"json": …}` | the converter's JSON |
| `{"payload": "…"}` | any other payload, in base64 |
| `{"value": …}` | JSON that pydantic reads as the return type, such as an operator's |
"""

import base64
from contextlib import suppress
from typing import Any

import msgspec
from msgspec import Raw
from pydantic import PydanticUserError, TypeAdapter
from temporalio.api.common.v1 import Payload
from temporalio.converter import PayloadConverter

from onceward.core import values

_JSON = {"encoding": b"json/plain"}


class Results:
    def __init__(self, hint: Any, converter: PayloadConverter) -> None:
        self._hint, self._converter = hint, converter
        self.needed = hint is not type(None)
        try:
            self._adapter: TypeAdapter[Any] = TypeAdapter(hint)
        except PydanticUserError:
            self._adapter = TypeAdapter(Any)

    @property
    def schema(self) -> dict[str, Any]:
        """For `mark-done`, which has only the ledger."""
        with suppress(PydanticUserError):
            return self._adapter.json_schema()
        return {}

    def stored(self, result: object) -> Raw | None:
        try:
            [payload] = self._converter.to_payloads([result])
        except Exception:  # From the user's converter. The effect happened all the same.
            return None
        if dict(payload.metadata) == _JSON:
            with suppress(ValueError):  # Python writes NaN, which is not JSON.
                values.loads(payload.data)
                return Raw(b'{"json":%s}' % payload.data)
        return Raw(b'{"payload":"%s"}' % base64.b64encode(payload.SerializeToString()))

    def restored(self, stored: str | None) -> list[Any]:
        """The result, or an empty list if it was cut short or no longer fits."""
        with suppress(Exception):  # From the user's converter or validators.
            match msgspec.json.decode(stored or "{}", type=dict[str, Raw]):
                case {"json": text}:
                    return [self._decode(Payload(metadata=_JSON, data=bytes(text)))]
                case {"payload": text}:
                    return [self._decode(Payload.FromString(msgspec.json.decode(text, type=bytes)))]
                case {"value": text}:
                    return [self._adapter.validate_json(bytes(text), by_alias=True, by_name=True)]
        return []

    def _decode(self, payload: Payload) -> Any:
        """An annotation may be loose, so it is used only if the workflow then gets the same."""
        with suppress(Exception):
            [typed] = self._converter.from_payloads([payload], [self._hint])
            if self._converter.to_payloads([typed]) == [payload]:
                return typed
        return self._converter.from_payloads([payload])[0]
