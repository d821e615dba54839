"""The result that an operator gives for a guarded activity."""

import asyncio
import math
from itertools import islice

from onceward.core import values
from onceward.core.errors import InvalidEffect, TooLarge, needs_extra
from onceward.core.model.record import Record
from onceward.ledger import Ledger, facts


def parse(typed: str) -> object:
    try:
        return values.parse_input("result", typed)
    except InvalidEffect as error:
        advice = '. Text goes in double quotes, as in "re_71"' * (typed.strip()[:1] not in "{[")
        raise type(error)(error.field, error.problem + advice) from None


async def stored(ledger: Ledger, record: Record, result: object) -> str:
    """As the ledger keeps it, if it is of the type that the activity returns."""
    name = record.subject.effect_type
    if (schema := await ledger.read(facts.result_schema, name)) is None:
        raise InvalidEffect(
            "result", f"{name} takes none: no worker guards it as an activity that returns one"
        )
    values.check_value("result", result, room=math.inf)
    if len((text := values.dumps({"value": result})).encode()) > values.MAX_PAYLOAD_BYTES:
        raise TooLarge("result", f"is larger than {values.MAX_PAYLOAD_BYTES >> 20} MiB")
    with needs_extra("service"):
        import jsonschema  # Slow to import, and seldom needed.
    kind = jsonschema.Draft202012Validator
    errors = kind(schema, format_checker=kind.FORMAT_CHECKER).iter_errors(result)
    # A long result takes seconds to check, and may be wrong in a million places.
    if error := await asyncio.to_thread(jsonschema.exceptions.best_match, islice(errors, 100)):
        field = ".".join(["result", *map(str, error.absolute_path)])
        raise InvalidEffect(
            field, f"is not what {name} returns: {values.brief(error.message, 200)}"
        )
    return text
