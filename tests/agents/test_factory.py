"""The schema that a model is shown, and the host's mistakes."""

from decimal import Decimal
from enum import Enum
from typing import Annotated, Any, Literal

import pytest
from jsonschema import Draft202012Validator
from pydantic import BaseModel, Field
from temporalio.contrib.pydantic import pydantic_data_converter
from temporalio.converter import DataConverter

from onceward import ConfigError, Effect, Identity, InvalidEffect
from onceward.agents import EffectTool, StatusTool, effect_tool, status_tool


class Speed(Enum):
    SLOW = "slow"
    FAST = "fast"


class Home(BaseModel):
    kind: Literal["home"]


class Locker(BaseModel):
    kind: Literal["locker"]
    number: int = 1


class Customs(BaseModel):
    forms: dict[str, Any]


class Ship(Effect, name="ship"):
    order_id: Identity[Annotated[str, Field(pattern="^ORD-")]]
    to: Annotated[Home | Locker, Field(discriminator="kind")]
    speed: Annotated[Speed, Field(description="How soon.")] = Speed.SLOW
    insured: Annotated[Decimal | None, Field(le=500)] = None
    customs: Customs | None = None


def test_strict_mode_refuses_a_free_form_value_by_name():
    with pytest.raises(ConfigError, match="forms: strict mode"):
        effect_tool(Ship, scope="s", strict=True)


def test_in_strict_mode_every_key_is_given_and_null_leaves_one_out():
    tool = effect_tool(Ship, scope="s", bind={"customs": {"forms": {}}}, strict=True)
    assert tool.parameters["$defs"].keys() == {"Home", "Locker", "Speed"}
    assert tool.parameters["required"] == [*tool.parameters["properties"]]
    assert "oneOf" not in str(tool.parameters)
    given = dict.fromkeys(tool.parameters["required"]) | {"order_id": "ORD-1"}
    given["to"] = {"kind": "home"}
    Draft202012Validator(tool.parameters).validate(given)
    assert Ship(**tool.read(given)[0]).speed is Speed.SLOW


@pytest.mark.parametrize(
    "bind",
    [{"order_id": "3300"}, {"order_id": " "}, {"insured": "lots"}, {"insured": 501}, {"nope": 1}],
)
def test_a_bad_binding_raises_when_the_tool_is_made(bind):
    with pytest.raises((InvalidEffect, ConfigError), match=next(iter(bind))):
        effect_tool(Ship, scope="s", bind=bind)


@pytest.mark.parametrize("converter", [DataConverter.default, pydantic_data_converter])
async def test_a_tool_survives_a_converter(converter):
    choices = {"insured": ["0.10", None], "speed": [Speed.FAST]}
    bind = {"order_id": "ORD-1", "customs": None}
    tool = effect_tool(Ship, scope="s", bind=bind, choices=choices, strict=True)
    both = [tool, status_tool(tool)]
    assert await converter.decode(await converter.encode(both), [EffectTool, StatusTool]) == both
