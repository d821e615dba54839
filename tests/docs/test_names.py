"""The commands, TOML, routes, variables and metrics that the docs show exist."""

import re
import shlex
import shutil
import tomllib
from pathlib import Path
from urllib.parse import parse_qs

import certifi
import pytest
import typer
from prometheus_client.parser import text_string_to_metric_families

import onceward
from onceward.cli.main import app
from onceward.contrast import shop
from onceward.service.api import build_app
from onceward.service.config import load
from onceward.service.runtime.metrics import Metrics
from tests.docs.pages import PAGES, blocks, spans, table_rows
from tests.support.command import ROOT

DOCS = "\n".join(PAGES.values())
PLACEHOLDER = re.compile(r"[A-Z_]+|\{\w+\}")


@pytest.fixture
def cli():
    return typer.main.get_command(app)


def subcommand(command, words):
    """The command that the first words name, and the rest of the words."""
    while words and words[0] in getattr(command, "commands", {}):
        command, words = command.commands[words[0]], words[1:]
    return command, words


def flags_of(command):
    return {"--help", *(flag for it in command.params for flag in [*it.opts, *it.secondary_opts])}


def descendants(command):
    yield command
    for inner in getattr(command, "commands", {}).values():
        yield from descendants(inner)


def exists(cli, shown):
    """Whether a command in prose exists. It may have placeholders, and leave arguments out."""
    command, rest = subcommand(cli, shown.partition(" -- ")[0].split())
    candidates = [command]
    if hasattr(command, "commands") and rest:
        if not (PLACEHOLDER.fullmatch(rest[0]) or rest[0].startswith("--")):
            return False
        candidates = descendants(command)
    flags = set(re.findall(r"--[a-z][a-z-]*", " ".join(rest)))
    return any(flags <= flags_of(candidate) for candidate in candidates)


def missing_commands(cli):
    shown = []
    for page, text in PAGES.items():
        for span in spans(text):
            first, _, rest = span.partition(" ")
            if first == "onceward":
                shown.append(rest)
            # That page is about the flags of the test suites.
            elif first in cli.commands or (first.startswith("--") and page != "docs/testing.md"):
                shown.append(span)
        for row in table_rows(text, "Command", "Control", "Order", "Verb"):
            shown += [span.removeprefix("onceward ") for span in spans(row[0])]
    return sorted({each for each in shown if not exists(cli, each)})


def test_every_command_and_flag_in_the_prose_exists(cli):
    assert missing_commands(cli) == []


def test_a_removed_command_or_flag_is_noticed(cli):
    del cli.commands["doctor"], cli.commands["unblock"]
    worker = cli.commands["worker"]
    worker.params = [each for each in worker.params if "--metrics-port" not in each.opts]
    assert {"doctor", "unblock", "worker --metrics-port 9464"} <= set(missing_commands(cli))


def test_every_command_line_parses(cli, monkeypatch):
    monkeypatch.setenv("TEMPORAL_CODEC_ENDPOINT", "")  # Parsing its option sets it.
    script = "".join(code for page in PAGES for code in blocks(page, "sh", "console"))
    script = script.replace("\\\n", "")
    lines = re.findall(r"(?:^|\$ |\$\(|service )onceward ([^\n#&>)]*)", script, re.MULTILINE)
    assert len(lines) > 20
    for line in lines:
        command, arguments = subcommand(cli, shlex.split(line))
        assert not hasattr(command, "commands"), line
        command.make_context(line, arguments)


def completed(block):
    """A block, with whichever tables it relies on and does not show."""
    shown = tomllib.loads(block)
    effects, destinations = shown.get("effects", {}), shown.get("destinations", {})
    routed = {effect["destination"] for effect in effects.values()}
    for name in routed - destinations.keys():
        block += f'[destinations.{name}]\nkind = "http"\nurl = "https://example.com"\n'
    fields = {"key", *re.findall(r"\{(\w+)\}", block)} - {"reference", "destination_id"}
    for name in destinations.keys() - routed:
        block += f'[effects.{name}]\ndestination = "{name}"\nidentity = ["key"]\n'
        block += "".join(f'fields.{field} = "string"\n' for field in fields)
    upstreams = {each["upstream"] for each in destinations.values() if "upstream" in each}
    for name in upstreams - shown.get("upstreams", {}).keys():
        block += f'[upstreams.{name}]\ncommand = ["true"]\n'
    return block


@pytest.mark.parametrize(
    "block",
    [pytest.param(it, id=page) for page in PAGES for it in blocks(page, "toml")],
)
def test_every_toml_block_loads(block, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    for variable in re.findall(r"\$\{(\w+)\}", block):
        secret = "whsec_bm90IGEgcmVhbCBvbmUh" if "WEBHOOK" in variable else "sk_test_not_a_real_one"
        monkeypatch.setenv(variable, secret)
    shutil.copy(certifi.where(), "private-ca.pem")
    Path("hooks.py").write_text(
        "from onceward import FunctionDestination\n"
        "pager = FunctionDestination('pager', lambda effect, reference: None, probe=None)\n"
    )
    Path("onceward.toml").write_text(completed(block), encoding="utf-8")
    assert load(tmp_path / "onceward.toml").routes


def missing_routes(paths):
    shown = re.findall(r"`(GET|POST|PUT|PATCH|DELETE) (/[^`?]*)\??([^`]*)`", DOCS)
    shown += [("POST", path, "") for path in re.findall(r"curl .*:8080(/\S+)", DOCS)]
    missing = set()
    for method, path, query in shown:
        pattern = PLACEHOLDER.sub("[^/]+", path)
        operations = [
            methods[method.lower()]
            for served, methods in paths.items()
            if re.fullmatch(pattern, served) and method.lower() in methods
        ]
        taken = {each["name"] for it in operations for each in it.get("parameters", ())}
        if not operations or parse_qs(query).keys() - taken:
            missing.add(f"{method} {path}")
    return missing


def test_every_route_and_query_parameter_exists():
    paths = build_app(None, None).openapi()["paths"]
    assert missing_routes(paths) == set()
    del paths["/v1/cancellations"], paths["/v1/batches"]["post"]["parameters"]
    assert missing_routes(paths) == {"POST /v1/cancellations", "POST /v1/batches"}


def test_every_variable_is_read():
    package = Path(onceward.__file__).parent
    # The demonstrations only set them.
    files = set(package.rglob("*.py")) - set(package.glob("contrast/**/*.py"))
    source = "".join(file.read_text(encoding="utf-8") for file in files)
    compose = (ROOT / "docker-compose.yml").read_text()
    read = {*re.findall(r'"(ONCEWARD_\w+)"', source), *re.findall(r"[A-Z_]+", compose)}
    shown = set(re.findall(r"\b(?:ONCEWARD|IMAGE|PORT)_[A-Z_]+", DOCS))
    assert "ONCEWARD_LEDGER" in shown
    assert shown - read == set()


async def test_every_metric_is_served_with_its_labels(sqlite_url):
    engine = onceward.Onceward(sqlite_url, shop.routes("http://127.0.0.1")).engine
    await engine.open()
    text = await Metrics(engine).render()
    await engine.close()
    served = {
        sample.name.removesuffix("_count"): set(sample.labels)
        for family in text_string_to_metric_families(text.decode())
        for sample in family.samples
    }
    # A job has a series only once it runs.
    assert b"# TYPE onceward_job_failures gauge" in text
    served["onceward_job_failures"] = {"job_name"}
    shown = {
        f"onceward_{name}": set(spans(labels))
        for names, labels, *_ in table_rows(DOCS, "`onceward_`…")
        for name in spans(names)
    }
    assert "onceward_ledger_up" in shown
    assert shown == {name: served.get(name) for name in shown}
