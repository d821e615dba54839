from onceward.contrast.bench import suite


async def test_once_is_measured_with_the_watch_seeing_each_request(monkeypatch):
    monkeypatch.setattr(suite.ratios, "_rounds", lambda quick: 0)
    report = await suite.run(True, ["once"], print)
    assert report["ratios"]["once"] > 0
    assert report["comparisons"]["once"]["target"] == 0.92
