"""What the key names. A publish call times out, and the model calls again under a new call id."""

from typing import Any

from onceward.agents import ActivityTool, EffectTool, effect_tool
from onceward.contrast.demos.agent_runs import SCOPE, AgentRuns, Key, Post, path_of
from onceward.contrast.stage import Stage
from onceward.core.model import events
from onceward.testing.proxy import Action, Fault

ARM = "A scripted agent publishes twice, to a destination that honours keys"
OURS, NEW_RUN = "business identity (Onceward)", "new run"
FIRST = {"channel": "news", "text": "We have launched."}
AGAIN = {
    "same arguments": FIRST,
    "reworded": {**FIRST, "text": "Our launch is here."},
    "material change": {**FIRST, "channel": "everyone"},
    NEW_RUN: FIRST,
}
WHY = {"rationale": "The first call timed out."}


async def run(stage: Stage) -> dict[str, Any]:
    proxy = await stage.proxy()
    agent, path = AgentRuns(stage, proxy), path_of(Post)
    tools: dict[str, ActivityTool | EffectTool] = {
        key: agent.plain_tool(path, key, attempts=1)
        for key in (Key.NONE, Key.ARGUMENTS, Key.POSITION)
    }
    tools[OURS] = effect_tool(Post, scope=SCOPE)
    cases = [(key, repeat) for key in tools for repeat in AGAIN]
    articles = {case: f"article-{number:02}" for number, case in enumerate(cases)}
    tasks, later = {}, {}
    for (key, repeat), article in articles.items():
        proxy.add(Fault(Action.LOSE_REPLY, marker=article))
        first = (tools[key], {"article_id": article, **FIRST})
        why = WHY if key == OURS else {}
        again = (tools[key], {"article_id": article, **AGAIN[repeat], **why})
        if repeat == NEW_RUN:
            tasks[key, repeat] = agent.task(article, first)
            later[key, repeat] = agent.task(f"{article} again", again)
        else:
            tasks[key, repeat] = agent.task(article, first, again)
    await agent.start_worker()
    runs = {case: await agent.start(task) for case, task in tasks.items()}
    outcome = {case: await agent.told(handle) for case, handle in runs.items()}
    lost = sum(each.fault is not None for each in proxy.log)
    stage.say(ARM, "Each first call commits, and its reply is lost", f"{lost} replies", "proxy")
    await agent.kill(ARM, "before the new runs")
    await agent.start_worker()
    for case, task in later.items():
        outcome[case] = await agent.told(await agent.start(task))
    counts = {case: len(await agent.made(path, article_id=articles[case])) for case in cases}
    await _audit(stage, outcome[OURS, "reworded"]["effect_id"])
    rows = [
        {
            "key": key,
            **{repeat: _cell(counts[key, repeat], outcome[key, repeat]) for repeat in AGAIN},
        }
        for key in tools
    ]
    ours_once = all(counts[OURS, repeat] == 1 for repeat in AGAIN)
    others_twice = all(any(counts[key, r] > 1 for r in AGAIN) for key in tools if key != OURS)
    return {"rows": rows, "contrast_holds": ours_once and others_twice}


def _cell(count: int, outcome: dict[str, Any]) -> str:
    times = {1: "once", 2: "twice"}.get(count, f"{count} times")
    note = "refused as a caller bug" if "error" in outcome else outcome.get("status")
    return ", ".join(filter(None, [times, note, *outcome.get("differing", [])]))


async def _audit(stage: Stage, effect_id: str) -> None:
    _, repeat = await stage.recorded(effect_id, events.Decided, lambda each: each.variant)
    dedup = repeat.checks[-1]
    facts = {
        "An auditor reads the caller's rationale": repeat.caller.rationale,
        "That a repeat came": f"decision {repeat.number}, tool call {repeat.caller.call_id}",
        "That it was stopped": f"{dedup.name}: {dedup.verdict} ({dedup.evidence})",
        "And what the caller was told": repeat.message,
    }
    for title, evidence in facts.items():
        stage.say(ARM, title, evidence, "ledger")
