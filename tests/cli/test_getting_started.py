import json
import re
import sqlite3

import httpx
import pytest

from onceward.local.processes import Child, free_port
from tests.docs.pages import blocks
from tests.support.command import ONCEWARD, unforked
from tests.support.waiting import eventually


@pytest.mark.slow
async def test_from_init_to_a_duplicate_on_embedded_temporal(tmp_path, reference, monkeypatch):
    env = {"ONCEWARD_HOME": str(tmp_path / "home")}
    config, port = tmp_path / "onceward.toml", free_port()
    unforked("init", cwd=tmp_path)
    assert "exists already" in unforked("init", cwd=tmp_path, status=2).stderr
    config.write_text(config.read_text().replace("http://127.0.0.1:9000", reference.url))
    token = unforked("token", cwd=tmp_path, env=env).stdout.strip()
    headers = {"Authorization": f"Bearer {token}"}
    body = {"type": "order.create", "scope": "s", "fields": {"order_id": "1", "amount": "2.50"}}

    def checks(status):
        report = json.loads(
            unforked("doctor", "--json", cwd=tmp_path, env=env, status=status).stdout
        )
        return {each["check"]: each["health"] for each in report["checks"]}

    serve = [*ONCEWARD, "serve", "--config", config, "--port", port]
    async with Child(serve, tmp_path / "serve.log", env) as service:
        await service.ready(port)
        url = f"http://127.0.0.1:{port}/v1/effects?wait=60"
        told = [httpx.post(url, json=body, headers=headers, timeout=90).json() for _ in range(2)]
        assert [each["outcome"] for each in told] == ["committed", "duplicate"]
        await eventually(lambda: set(checks(0).values()) == {"ok"})
        assert len(await reference.committed()) == 1

        monkeypatch.setenv("ONCEWARD_TOKEN", token)
        [documented] = blocks("docs/guides/service.md", "python")
        exec(re.sub(r"127\.0\.0\.1:\d+", f"127.0.0.1:{port}", documented), {})
    assert service.status == 0
    made = sorted(each.item["order_id"] for each in await reference.committed())
    assert made == ["1", "9410", "9411", "9412"]

    with sqlite3.connect(tmp_path / "home/ledger.db") as ledger:
        ledger.execute("UPDATE onceward_effects SET state = 'PERSISTED'")
    failed = [check for check, health in checks(1).items() if health == "failed"]
    assert failed == ["cached state", "temporal"]
