import pytest

from onceward.contrast.bench import suite


@pytest.mark.slow
async def test_once_is_measured_with_the_watch_seeing_each_request(monkeypatch):
    monkeypatch.setattr(suite.ratios, "_rounds", lambda quick: 0)
    report = await suite.run(True, ["once"], print)
    assert report["ratios"]["once"] > 0
    assert report["comparisons"]["once"]["target"] == 0.92


@pytest.mark.slow
async def test_a_lone_effect_takes_few_statements():
    report = await suite.run(True, ["statements"], print)
    assert report["costs"] == {
        "statements for a lone effect, SQLite": 15,
        "statements for a lone effect, PostgreSQL": 10,
    }


@pytest.mark.slow
async def test_the_console_is_timed_on_an_aged_ledger(monkeypatch):
    monkeypatch.setattr(suite.costs, "AGED_QUICK", 1000)
    report = await suite.run(True, ["console"], print)
    assert report["ratios"] == {}
    assert report["costs"]["the console's page 'an effect', median ms"] > 0
