"""What a model may fill in: fences in the configuration file, in a class and in one tool."""

from decimal import Decimal
from typing import Annotated, Literal

import pytest
from pydantic import Field

from onceward import ConfigError, Effect, Identity, InvalidEffect
from onceward.agents import effect_tool
from onceward.service.config import load
from onceward.testing import MemoryDestination

FILE = """
[effects.refund]
destination = "bank"
identity = ["order_id"]
fields = { order_id = %s, extra = %s }

[destinations.bank]
kind = "http"
url = "http://127.0.0.1:9000/refunds"
"""
ORDER = '{ type = "string", pattern = "ORD-[0-9]+" }'


class Refund(Effect, name="refund.create"):
    order_id: Identity[str]
    amount: Decimal | None = None
    currency: str = "USD"


@pytest.fixture
def declared(tmp_path):
    def model(extra='"string?"'):
        (tmp_path / "onceward.toml").write_text(FILE % (ORDER, extra))
        [found] = load(tmp_path / "onceward.toml").routes
        return found

    return model


async def test_an_id_that_is_respelt_or_invented_pays_nothing(declared, onceward_env):
    model, payments = declared(), MemoryDestination()
    tool = effect_tool(model, scope="s")
    assert tool.parameters["properties"]["order_id"]["pattern"] == "^(?:ORD-[0-9]+)$"
    wrong = ["ord-3300", "#3300", "ORD 3300", "ORD\u20113300", "ORD-3300\u200b", "unknown", 3300]
    async with onceward_env({model: payments}) as env:
        told = [
            await tool.acall(env.client, {"order_id": each}, env.task_queue)
            for each in ("ORD-3300", " ORD-3300\n", *wrong)
        ]
    assert [it["status"] for it in told] == ["done", "already_done", *["invalid"] * len(wrong)]
    assert all("ORD-[0-9]+" in it["message"] for it in told[2:])
    assert len(payments.effects) == 1


@pytest.mark.parametrize("hidden", ["\u200b", "\u00ad", "\u2060", "\u3164", "\ufe0f", "\u00a0"])
def test_an_invisible_character_is_refused_with_no_fence(hidden):
    with pytest.raises(InvalidEffect, match=f"U\\+{ord(hidden):04X}"):
        effect_tool(Refund, scope="s").read({"order_id": f"ORD{hidden}1"})


async def test_a_tools_fence_holds_where_the_server_has_none(onceward_env):
    class Narrow(Effect, name="refund.create"):
        order_id: Identity[Literal["A", "B"]]

    tools = [
        effect_tool(Narrow, scope="s"),
        effect_tool(Refund, scope="s", choices={"order_id": ["A", "B"]}),
    ]
    payments = MemoryDestination()
    async with onceward_env({Refund: payments}) as env:
        for tool, own in zip(tools, "AB", strict=True):
            assert tool.parameters["properties"]["order_id"]["enum"] == ["A", "B"]
            told = await tool.acall(env.client, {"order_id": "C"}, env.task_queue)
            assert (told["status"], "one of A, B" in told["message"]) == ("invalid", True)
            await tool.acall(env.client, {"order_id": own}, env.task_queue)
    assert [each.order_id for each in payments.effects] == ["A", "B"]


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize(
    ("field", "allowed", "good"), [("currency", "EUR", "EUR"), ("amount", Decimal("10.50"), "10.5")]
)
def test_neither_a_default_nor_null_gets_round_choices(field, allowed, good, strict):
    tool = effect_tool(
        Refund, scope="s", bind={"order_id": "A"}, choices={field: [allowed]}, strict=strict
    )
    assert field in tool.parameters["required"]
    assert tool.parameters["properties"][field]["enum"] == [str(allowed)]
    assert tool.read({field: good})[0][field] == good
    for arguments in ({}, {field: None}, {field: "11"}):
        with pytest.raises(InvalidEffect, match=f"{field}: must be one of {allowed}"):
            tool.read(arguments)


def test_null_can_be_a_choice():
    tool = effect_tool(Refund, scope="s", bind={"order_id": "A"}, choices={"amount": [5, None]})
    assert tool.parameters["properties"]["amount"]["enum"] == ["5", None]
    assert tool.read({"amount": None})[0]["amount"] is None


@pytest.mark.parametrize(
    "choices",
    [{"amount": []}, {"amount": "5"}, {"amount": 5}, {"amount": ["x"]}, {"order_id": ["A"]}],
)
def test_bad_choices_raise_when_the_tool_is_made(choices):
    with pytest.raises((ConfigError, InvalidEffect), match=next(iter(choices))):
        effect_tool(Refund, scope="s", bind={"order_id": "A"}, choices=choices)


def test_the_bounds_of_a_decimal_are_shown_and_kept():
    class Bounded(Effect, name="bounded"):
        key: Identity[str]
        amount: Annotated[Decimal | None, Field(gt=0, le=Decimal("99.99"))] = None

    tool = effect_tool(Bounded, scope="s", bind={"key": "k"})
    shown = tool.parameters["properties"]["amount"]
    assert shown["type"] == ["string", "null"]
    assert "at most 99.99 and more than 0" in shown["description"]
    for good in ("99.99", None):
        tool.read({"amount": good})
    for bad in ("0", "99.991", "NaN", "lots"):
        with pytest.raises(InvalidEffect, match="at most"):
            tool.read({"amount": bad})


@pytest.mark.parametrize(
    ("table", "good", "bad"),
    [
        ('type = "string", pattern = "a|b"', ["a", "b"], ["ab", "xb", "a\n"]),
        ('type = "string", choices = ["EUR", "USD"]', ["EUR"], ["eur", ""]),
        ('type = "integer", choices = [1, 2]', [2], [3]),
        ('type = "integer", minimum = 0, maximum = 5', [0, 5], [-1, 6]),
        ('type = "decimal", minimum = "0.01"', ["0.01", 7], ["0.009", "-1"]),
        ('type = "decimal?", maximum = "500"', ["500.00", None], ["500.01"]),
    ],
)
def test_a_fence_in_the_file_holds_in_the_tool_and_in_the_type(declared, table, good, bad):
    model = declared(f"{{ {table} }}")
    for check in (model.from_fields, effect_tool(model, scope="s").read):
        for value in good:
            check({"order_id": "ORD-1", "extra": value})
        for value in bad:
            with pytest.raises(InvalidEffect, match="extra: must"):
                check({"order_id": "ORD-1", "extra": value})


@pytest.mark.parametrize(
    ("table", "key"),
    [
        ('type = "string", pattern = "("', "pattern"),
        ('type = "string", pattern = "a)|(b"', "pattern"),
        ('type = "string", pattern = ""', "pattern"),
        ('type = "integer", pattern = "1"', "pattern"),
        ('type = "string", choices = []', "choices"),
        ('type = "string", choices = [1]', "choices"),
        ('type = "integer", choices = [true]', "choices"),
        ('type = "integer", choices = [9], maximum = 5', "choices"),
        ('type = "string", minimum = 1', "minimum"),
        ('type = "decimal", maximum = "lots"', "maximum"),
        ('type = "decimal", minimum = 5, maximum = 1', "minimum"),
        ('type = "string", patern = "a"', "patern"),
        ('type = "text"', "type"),
        ('pattern = "a"', "type"),
    ],
)
def test_a_bad_fence_is_refused_by_name(declared, table, key):
    with pytest.raises(ConfigError, match=rf"effects\.refund\.fields\.extra\.{key}"):
        declared(f"{{ {table} }}")
