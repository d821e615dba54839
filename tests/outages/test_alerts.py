"""The example alert rules, as Prometheus reads them."""

import json
import re
import subprocess

import pytest

from onceward.activities.engine import Engine
from onceward.activities.routes import Routes
from onceward.contrast import shop
from onceward.ledger import Ledger
from onceward.service.runtime.metrics import Metrics
from tests.support.command import ROOT
from tests.support.programs import needed

RULES = ROOT / "deploy/alerts.yml"


def promtool(*arguments):
    command = [needed("promtool"), *arguments]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


async def test_the_rules_are_valid_and_name_real_metrics(sqlite_url):
    promtool("check", "rules", RULES)
    async with Ledger(sqlite_url) as ledger:
        served = await Metrics(Engine(ledger, Routes(shop.routes("http://127.0.0.1")))).render()
    names = set(re.findall(r"onceward_\w+", served.decode()))
    assert set(re.findall(r"onceward_\w+", RULES.read_text())) <= names


@pytest.mark.parametrize(
    ("alert", "series", "values", "firing"),
    [
        ("LedgerDown", "ledger_up", "1 0+0x9", {2: 0, 4: 1}),
        ("LedgerDown", "ledger_up", "1 NaN NaN NaN NaN", {2: 0, 4: 1}),
        ("RestoreDetected", 'restore{declared_by="itself"}', "0 0 1 1 0", {1: 0, 2: 1, 4: 0}),
        ("RestoreDetected", 'restore{declared_by="operator"}', "1 1 1", {2: 0}),
        ("JobFailing", 'job_failures{job_name="watermarks"}', "0 2 9 20 0", {2: 0, 3: 1, 4: 0}),
        ("BreakerOpen", 'breaker_open{destination="shop"}', "1+0x6 0", {4: 0, 6: 1, 7: 0}),
    ],
)
def test_an_alert_fires_when_it_should(tmp_path, alert, series, values, firing):
    query = f'count(ALERTS{{alertname="Onceward{alert}", alertstate="firing"}}) or vector(0)'
    expected = [
        {"expr": query, "eval_time": f"{minute}m", "exp_samples": [{"value": count}]}
        for minute, count in firing.items()
    ]
    given = [{"series": f"onceward_{series}", "values": values}]
    test = {"interval": "1m", "input_series": given, "promql_expr_test": expected}
    (file := tmp_path / "test.yml").write_text(
        json.dumps({"rule_files": [str(RULES)], "tests": [test]})
    )
    promtool("test", "rules", file)
