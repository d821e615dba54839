import json
import re
import sys
import tomllib
from decimal import Decimal
from http import HTTPStatus
from pathlib import Path
from types import MappingProxyType

import pytest
from jsonschema import Draft202012Validator

from onceward import FunctionDestination, HttpDestination, Ok, Rejected, Smtp, once
from onceward.activities.routes import Routes
from onceward.core.errors import ConfigError, InvalidEffect
from onceward.core.model.declaration import Tier
from onceward.core.model.effects import type_of
from onceward.destinations._http.wire import Reply
from onceward.destinations.base import Outbound
from onceward.service.config import load
from onceward.service.config.effects import _TYPES
from tests.support.command import ROOT, onceward

BASE = """
[effects."order.create"]
destination = "shop"
fields = { id = "string" }
identity = ["id"]
#effect
[destinations.shop]
kind = "http"
url = "http://127.0.0.1:9000/orders"
#shop
"""


@pytest.fixture
def loaded(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])

    def write(text):
        (tmp_path / "onceward.toml").write_text(text, encoding="utf-8-sig")
        return load(tmp_path / "onceward.toml")

    return write


def request(config, **fields):
    [(model, shop)] = config.routes.items()
    intent = Routes(config.routes).intent("order.create", "s", fields)
    return shop.request(Outbound(intent.subject, "ref", model, intent.payload, 0))


def test_the_starter_lists_every_type_of_field():
    [listed] = re.findall(r"# Types: (.*)\.", (ROOT / "service/config/starter.toml").read_text())
    assert set(listed.split(", ")) == _TYPES.keys()


def test_the_starter_loads():
    config = load(Path(__file__).parents[2] / "service/config/starter.toml")
    assert config.destinations["shop"].declaration.tier is Tier.C2
    assert (config.reconcile_every, config.sweep_every) == (10, 300)
    body = request(config, order_id="A", amount=Decimal("1.10"))[3]
    assert body == b'{"amount":"1.10","client_ref":"ref","order_id":"A"}'


def test_dates_times_and_exact_text(loaded):
    fields = 'fields = { id = "exact", day = "date", at = "datetime", due = "datetime?" }'
    text = BASE.replace('fields = { id = "string" }', fields)
    config = loaded(text.replace('["id"]', '["id", "day", "at"]'))
    routes, given = Routes(config.routes), {"id": "aB", "day": "2026-03-01"}
    ids = {
        routes.intent("order.create", "s", {**given, "at": at}).subject.effect_id
        for at in ("2026-03-01T10:00Z", "2026-03-01 11:00:00.000+01:00")
    }
    assert (len(ids), routes["order.create"].effect_type.exact) == (1, {"id"})
    given["at"] = "2026-03-01T11:00+01:00"
    assert json.loads(request(config, **given)[3]) == given | {"at": "2026-03-01T11:00:00+01:00"}
    for field, wrong in [("at", "2026-03-01T10:00"), ("day", "1772359200"), ("due", 1772359200)]:
        with pytest.raises(InvalidEffect, match=f"{field}: must be a .*such as 2026-03-01"):
            routes.intent("order.create", "s", {**given, field: wrong})


def test_options_reach_their_owners(loaded):
    effect = 'description = "Buy."\napproval = true\nrate_cap = { sends = 10, per = "1m" }'
    shop = 'send_timeout = 1.5\nidempotency = { window = "24h" }\nbody = { fee = 0.10 }'
    config = loaded(BASE.replace("#effect", effect) + shop + '\n[reconciler]\nevery = "2s"')
    [(model, destination)] = config.routes.items()
    declared = type_of(model)
    assert (model.__doc__, declared.approval, declared.rate_cap.period) == ("Buy.", True, 60)
    assert (destination.declaration.tier, destination.declaration.send_timeout) == (Tier.C1, 1.5)
    assert config.reconcile_every == 2
    assert request(config, id="A")[3] == b'{"fee":0.10}'


@pytest.mark.parametrize(
    "name", ["from", "order-id", "json", "model_config", "_x", "self", "field_0", "Config", "mro"]
)
def test_a_field_may_have_any_name(loaded, name):
    config = loaded(BASE.replace("{ id", f'{{ "{name}"').replace('["id"]', f'["{name}"]'))
    assert request(config, **{name: "A"})[3].decode() == f'{{"{name}":"A"}}'


@pytest.mark.parametrize(
    ("kind", "good", "bad"),
    [
        ("string", "a", 1),
        ("integer", 1, True),
        ("decimal", "1.10", True),
        ("decimal?", None, 0.1),
        ("boolean", True, 1),
        ("object", {"a": Decimal("0.1")}, []),
        ("array?", [1], {}),
    ],
)
def test_types_are_strict(loaded, kind, good, bad):
    config = loaded(BASE.replace(" }", f', x = "{kind}" }}'))
    request(config, id="A", x=good)
    with pytest.raises(InvalidEffect, match=r"^x: "):
        request(config, id="A", x=bad)


def test_an_integer_identity_is_sent_as_a_number(loaded):
    config = loaded(BASE.replace('"string"', '"integer"'))
    assert request(config, id=7)[3] == request(config, id="7")[3] == b'{"id":7}'
    with pytest.raises(InvalidEffect):
        request(config, id="seven")


def test_values_from_the_environment_are_hidden(loaded, monkeypatch):
    monkeypatch.setenv("SHOP_KEY", "a&b{c}")
    monkeypatch.setenv("SHOP_USER", "hunter2")
    text = BASE.replace("/orders", "/orders?k=${SHOP_KEY}") + 'headers = { X = "${SHOP_USER}" }'
    config = loaded(text)
    assert request(config, id="A")[1].endswith("?k=a%26b%7Bc%7D")
    assert config.destinations["shop"]._wire.secrets.scrub("a&b{c} hunter2") == "[secret] [secret]"
    monkeypatch.setenv("SHOP_USER", "hunter2\nx")
    with pytest.raises(ConfigError) as caught:
        loaded(text)
    assert "hunter2" not in str(caught.value)


def test_python_objects_beside_the_file(loaded, tmp_path):
    (tmp_path / "beside_config.py").write_text(
        "from onceward import Effect, FunctionDestination, Identity\n"
        "class Ping(Effect, name='ping'):\n    id: Identity[str]\n"
        "pager = FunctionDestination('unnamed', print, probe=None)\n"
    )
    text = (
        '[effects.ping]\npython = "beside_config:Ping"\ndestination = "pager"\n'
        '[destinations.pager]\nkind = "python"\nobject = "beside_config:pager"'
    )
    assert [(m.__name__, d.name) for m, d in loaded(text).routes.items()] == [("Ping", "pager")]
    with pytest.raises(ConfigError, match="did you mean Ping"):
        loaded(text.replace(":Ping", ":Pnig"))
    with pytest.raises(ConfigError, match="the class is named ping"):
        loaded(text.replace("effects.ping", "effects.pong"))


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ("url", "urll", "destinations.shop.urll: unknown key; did you mean url?"),
        ("identity", "identiy", '"order.create".identiy: unknown key; did you mean identity?'),
        ('"order.create"', "order.create", 'needs quotes: [effects."order.create"]'),
        ('"shop"', '"shpo"', "did you mean shop?"),
        ('"http"', '"ftp"', 'shop.kind: must be "http" or'),
        ('"string"', '"strng"', "fields.id: 'strng' is not a type; did you mean string?"),
        ('"string"', '"decimal"', "fields.id: is an identity"),
        ("#effect", 'wording = ["id"]', "wording: id is already in identity"),
        (
            "#effect",
            "rate_cap = { sends = 0, per = 1 }",
            'create": rate_cap: sends must be at least 1',
        ),
        ("/orders", "/{nope}", "destinations.shop: {nope} is not a field of order.create"),
        ("/orders", "/${ONCEWARD_UNSET}", "shop.url: the environment variable ONCEWARD_UNSET"),
        ("#shop", 'send_timeout = "soon"', "shop.send_timeout: write 'soon' as a duration"),
        ("#shop", "max_resends = true", "shop.max_resends: must be a whole number"),
        ("#shop", 'settle_within = "1s"', "shop.settle_within: means nothing without a probe"),
        ("#shop", "body = { x = nan }", "shop.body: a value in it must be a finite number"),
        ("#shop", 'probe = { url = "http://127.0.0.1" }', "shop.probe.next_page: is missing"),
        ("#shop", 'encoding = "xml"', 'shop.encoding: must be "json" or "form"'),
        ("#shop", 'ok = ["200"]', "shop.ok: must be a list of HTTP statuses, such as"),
        ("#shop", "probe = 1", "shop.probe: must be a table"),
        ("#shop", 'probe = { url = "http://a", next_page = "x" }', "shop.probe.next_page: write"),
        ("#shop", 'headers = { "X Y" = "${" }', 'shop.headers."X Y": write an environment'),
        ("#shop", 'secrets = ["${ONCEWARD_UNSET}"]', "shop.secrets.0: the environment variable"),
        ("#shop", "key_window = 1\nidempotency.window = 1", "shop.key_window: idempotency.window"),
        ("#shop", "[reconcile]", "toml: reconcile: unknown key; did you mean reconciler?"),
        ("#shop", "[destinations]\nother = 1", "destinations.other: must be a table"),
        ('kind = "http"', "", 'shop.kind: is missing; add it as "http" or'),
        ("#effect", 'python = "a:B"', "fields: the class named by `python` declares this"),
        ("#shop", "watch = false", "shop.watch: unknown key"),
        ("#shop", 'progress = { field = "s", succeeded = [{}] }', "shop.progress.succeeded: must"),
        ("#shop", "= 1", "is not valid TOML"),
    ],
)
def test_a_mistake_names_the_file_the_key_and_the_cure(loaded, old, new, said):
    with pytest.raises(ConfigError, match=r"onceward\.toml: ") as caught:
        loaded(BASE.replace(old, new))
    assert said in str(caught.value)


def test_a_missing_file_points_to_init(tmp_path):
    with pytest.raises(ConfigError, match="onceward init"):
        load(tmp_path / "none.toml")


@pytest.mark.parametrize(
    "line", ['headers = "@"', 'headers.X = ["@"]', 'secrets = "@"', 'encoding = "@"', 'token = "@"']
)
def test_a_misplaced_secret_is_not_quoted(loaded, line):
    with pytest.raises(ConfigError) as caught:
        loaded(BASE + line.replace("@", "hunter2"))
    assert "hunter2" not in str(caught.value)
    assert caught.value.__suppress_context__


@pytest.fixture(scope="module")
def schema():
    printed = json.loads(onceward("schema", cwd=ROOT).stdout)
    Draft202012Validator.check_schema(printed)
    return Draft202012Validator(printed)


def test_the_schema_accepts_every_example(schema):
    files = [*ROOT.glob("[sd]*/**/*.toml"), *ROOT.glob("tests/**/*.toml")]
    assert {"starter.toml", "every-key.toml"} <= {each.name for each in files}
    pages = "".join(
        each.read_text("utf-8") for each in [ROOT / "README.md", *ROOT.glob("docs/**/*.md")]
    )
    examples = re.findall(r"(?s)```toml\n(.*?)```", pages)
    assert len(examples) >= 6
    for text in [*examples, *(each.read_text("utf-8") for each in files)]:
        schema.validate(tomllib.loads(text))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("#shop", "send_timeuot = 1"),
        ("#effect", "aproval = true"),
        ("#shop", "[reconciller]"),
        ("#shop", 'probe = { url = "u", next_page = "none", item = "data" }'),
        ('"string"', '"strng"'),
        ('"http"', '"smtp"'),
    ],
)
def test_the_schema_rejects_a_mistake(schema, old, new):
    assert schema.is_valid(tomllib.loads(BASE))
    assert not schema.is_valid(tomllib.loads(BASE.replace(old, new)))


def test_the_schema_describes_every_key(schema):
    tables = [schema.schema, *schema.schema["$defs"].values()]
    keys = [key for table in tables for key in table.get("properties", {}).values()]
    assert len(keys) > 100
    assert all(key.get("description") for key in keys)


@pytest.mark.parametrize(
    ("key", "value", "said"),
    [
        ("concurrency", 0, "concurrency: must be at least 1"),
        ("max_resends", "1", "max_resends: must be a whole number"),
        ("send_timeout", True, "send_timeout: must be a duration"),
        ("breaker", "no", "breaker: must be true or false"),
        ("reference_style", "hex:8", 'reference_style: must be "uuid"'),
        ("send_timeuot", 1, "send_timeuot: unknown key; did you mean send_timeout?"),
    ],
)
def test_python_toml_and_once_refuse_an_option_alike(loaded, key, value, said):
    for declaring in (
        lambda: loaded(f"{BASE}{key} = {json.dumps(value)}"),
        lambda: HttpDestination("shop", "http://127.0.0.1/orders", **{key: value}),
        lambda: FunctionDestination("shop", print, probe=None, **{key: value}),
        lambda: once("pay", identity=["order"], scope="s", probe=None, **{key: value}),
    ):
        with pytest.raises(ConfigError, match=re.escape(said)):
            declaring()


def test_python_takes_any_collection_of_statuses_and_any_mapping():
    headers = MappingProxyType({"X-Shop": "a"})
    shop = HttpDestination(
        "shop",
        "http://127.0.0.1/o",
        ok=range(200, 203),
        rejected={HTTPStatus.GONE},
        headers=headers,
    )
    assert isinstance(shop.classify(Reply(202, {}, b"{}")), Ok)
    assert isinstance(shop.classify(Reply(410, {}, b"{}")), Rejected)


def test_the_schema_has_each_kinds_defaults(schema):
    tables = schema.schema["$defs"]
    defaults = {
        name: tables[name]["properties"]["concurrency"]["default"]
        for name in ("HttpTable", "SmtpTable")
    }
    assert defaults == {"HttpTable": 32, "SmtpTable": 8}
    assert Smtp(host="127.0.0.1", sender="shop@example.com").declaration.concurrency == 8
