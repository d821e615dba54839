import pytest

from onceward.contrast.demos import approval, keys, refund, unknown
from onceward.contrast.stage import staged


async def rows(story, folder, address):
    async with staged(folder, address=address) as stage:
        summary = await story.run(stage)
    assert summary["contrast_holds"], summary
    assert any("exit status -9" in beat.evidence for beat in stage.beats)
    return [list(row.values())[1:] for row in summary["rows"]]


@pytest.mark.slow
async def test_a_crash_in_the_middle_of_a_refund(tmp_path, temporal_address):
    assert await rows(refund, tmp_path, temporal_address) == [
        ["360.00", 2],
        ["180.00", 1],
        ["360.00", 1],
        *[["180.00", 1]] * 3,
    ]


@pytest.mark.slow
async def test_what_the_key_names(tmp_path, temporal_address):
    refused, repeat = "once, refused as a caller bug", "once, already_done"
    assert await rows(keys, tmp_path, temporal_address) == [
        ["twice"] * 4,
        ["once", "twice", "twice", "once"],
        ["once", refused, refused, "twice"],
        [repeat, repeat, "once, conflict, channel", repeat],
    ]


@pytest.mark.slow
async def test_parked_for_a_person(tmp_path, temporal_address):
    assert await rows(approval, tmp_path, temporal_address) == [[1, True]] * 2


@pytest.mark.slow
async def test_unknown_on_waking(tmp_path, temporal_address):
    told = await rows(unknown, tmp_path, temporal_address)
    assert told == [["unknown", 1], ["done", 1], ["already_done", 1]]
