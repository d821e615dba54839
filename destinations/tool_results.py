"""An MCP tool's result, cut into the parts that a `Reader` takes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from onceward.core.values import dig_all, dig_each
from onceward.destinations._http import reply_limits
from onceward.destinations._http.conditions import Rule
from onceward.destinations._http.replies import admits_failure, as_reply
from onceward.destinations._http.transport import MAX_REPLY_BYTES, Stop
from onceward.destinations._http.wire import Reply
from onceward.destinations.secrets import Secrets

if TYPE_CHECKING:
    from mcp import types

_KEPT_TEXT = 1000
# Each layer of each block is read as a reply of its own.
_MOST_LAYERS = 8
_MOST_BLOCKS = 10_000


class Block:
    """A result's structure, or one of its texts."""

    def __init__(self, value: Any) -> None:
        # SDKs put what a tool returns in {"result": …}, and a path may be written with or without.
        self.layers = [_parsed(value)]
        while isinstance(self.layers[-1], dict) and "result" in self.layers[-1]:
            if len(self.layers) == _MOST_LAYERS:
                raise Stop(f"the result is wrapped more than {_MOST_LAYERS} times")
            self.layers.append(_parsed(self.layers[-1]["result"]))
        self.is_json = isinstance(self.layers[0], dict | list)

    def at(self, path: str) -> list[Any]:
        return next((dig_each(it, path) for it in self.layers if dig_all(it, path)), [None])

    @property
    def admits_failure(self) -> bool:
        return any(map(admits_failure, self.layers))


class ToolResult:
    def __init__(self, result: "types.CallToolResult", secrets: Secrets) -> None:
        """Raises `Stop` if it is past a limit."""
        if len(result.content) > _MOST_BLOCKS:
            raise Stop(f"the result has more than {_MOST_BLOCKS:,} blocks")
        reply_limits.check(result.model_dump_json(include={"structured_content"}).encode())
        holders = (getattr(it, "resource", it) for it in result.content)
        texts = [it.text for it in holders if hasattr(it, "text")]
        structure, given = result.structured_content, [_parsed(_cut(it)) for it in texts]
        # The structure of a tool that returns text is only that text again.
        if structure not in (None, {"result": "\n".join(texts)}):
            given = [structure, *_not_in(structure, given)]
        self.blocks = [Block(it) for it in given or [""]]
        self.text, self.is_error = "\n".join(map(_cut, texts)), result.is_error
        self._shown = secrets.scrub("\n".join(texts), _KEPT_TEXT)
        self._secrets = secrets

    def __str__(self) -> str:
        """Its beginning, without secrets."""
        return self._shown or self._secrets.scrub(str(self.blocks[0].layers[0]), _KEPT_TEXT)

    def kept(self, needed: str | None) -> Any:
        """What the ledger stores: JSON if there is any, and best what has the `needed` path."""
        layers = [it for block in self.blocks if block.is_json for it in block.layers]
        fitting = [it for it in layers if needed and dig_all(it, needed)]
        return next(iter(fitting or layers), {"text": self._shown})

    def parts(self, rules: Sequence[Rule]) -> list[Reply]:
        added = {"text": self.text, "is_error": self.is_error, "isError": self.is_error}
        # A rule may ask for a path in one block and words in another. Words alone speak only for
        # their own block, or they would hide a failure or an id in the next.
        sought = [it.contains for it in rules if it.contains and set(it.paths) - added.keys()]
        shared = [words for words in sought if words in self.text]
        status, readable = 500 if self.is_error else 200, any(it.is_json for it in self.blocks)
        return [
            _Part(status, {}, _body(layer), block, added, shared, readable)
            for block in self.blocks
            for layer in block.layers
        ]


@dataclass(frozen=True)
class _Part(Reply):
    block: Block
    added: Mapping[str, object]
    shared: Sequence[str]
    readable: bool
    """Some block is JSON, so prose beside it hides nothing from a path."""

    def at(self, path: str) -> list[Any] | None:
        if path in self.added:
            return [self.added[path]]
        return self.block.at(path) if self.readable else None

    def contains(self, text: str) -> bool | None:
        said = any(isinstance(it, str) and text in it for it in self.block.layers)
        return said or text in self.shared or super().contains(text)


def _parsed(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    reply_limits.check(body := value.encode(errors="replace"))
    found = Reply(200, {}, body).json()
    return found if isinstance(found, dict | list) else value


def _cut(text: str) -> str:
    # The mark makes it unreadable, so that no rule is ruled out by what is left.
    return text if len(text) <= MAX_REPLY_BYTES else f"{text[:_KEPT_TEXT]}\ufffd"


def _not_in(structure: Any, given: list[Any]) -> list[Any]:
    """The texts mostly repeat the structure, with one for each item if that is a list."""
    layers = Block(structure).layers
    items = layers[-1] if isinstance(layers[-1], list) else []
    known = {as_reply(it).body for it in (*layers, *items)}
    return [it for it in given if as_reply(it).body not in known]


def _body(layer: Any) -> bytes:
    if not isinstance(layer, str):
        return as_reply(layer).body
    # In `Created: {…}`, sound JSON is no sign of trouble. A model may have written it, though,
    # so no path is read from it.
    quoted = layer[layer.find("{") : layer.rfind("}") + 1]
    prose = layer if Block(quoted).admits_failure else layer.replace(quoted, "")
    return prose.encode(errors="replace")
