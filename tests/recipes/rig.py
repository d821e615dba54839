"""A recipe as it is shipped, on the real engine, with the fault proxy in front of its server."""

import re
import shutil
import sys
import time
import uuid
from collections.abc import Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass

import pytest
from sqlalchemy import make_url

from onceward.activities.engine import Engine
from onceward.activities.routes import Routes
from onceward.core.model.callers import Caller
from onceward.core.model.effects import intent_of
from onceward.ledger import Ledger
from onceward.ledger.database import SQLite
from onceward.service.config import load
from onceward.testing.proxy import Fault, FaultProxy
from tests.support.command import ROOT

RECIPES = ROOT / "examples/recipes"


@dataclass
class Provider:
    """A running server, and what a test must know to use a recipe on it."""

    recipe: str
    url: str
    env: dict[str, str]
    """The recipe's variables. `{url}` stands for the proxy."""
    marker: str
    """Text that a send has, and that no probe or token request has."""
    fields: Callable[[str], dict]
    """The fields of an effect with this name."""
    ids: Callable[[], Awaitable[list[str]]]
    """The id of every object at the server, read without the recipe."""

    def variables(self, url):
        return {name: value.replace("{url}", url) for name, value in self.env.items()}


class Rig:
    def __init__(self, provider, proxy, path):
        self.provider, self.proxy, self._skipped = provider, proxy, 0
        config = load(path)
        self._model, self.routes = config.model(None), config.routes
        self.url = f"sqlite:///{path.parent}/ledger.db"
        ledger = Ledger(SQLite(make_url(self.url), lambda: time.time() + self._skipped))
        self.engine = Engine(ledger, Routes(config.routes))

    def fault(self, action, **options):
        self.proxy.add(Fault(action, None, self.provider.marker, **options))

    @property
    def sends(self):
        return self.proxy.sends(self.provider.marker)

    async def run(self, patience=3 * 3600, **changes):
        """Ask for a new effect, skipping the ledger's clock over each wait.

        Returns the last outcome, and the ids of the objects that the server gained.
        """
        name = uuid.uuid4().hex
        self._intent = intent_of(self._model(**{**self.provider.fields(name), **changes}), "acme")
        self._caller, self._before = Caller(name), await self.provider.ids()
        return await self.go_on(patience)

    async def go_on(self, patience=3 * 3600):
        """As `run`, for the latest effect."""
        end = self._skipped + patience
        while True:
            told = await self.engine.perform(self._intent, self._caller)
            await self._read()
            done = told.outcome.kind.final or self.record.attention or told.delay is None
            if done or self._skipped >= end:
                return told.outcome, await self._made()
            self._skipped += max(told.delay, 0) + 0.001

    async def later(self, seconds=3 * 86400 + 1):
        """Where the latest effect stands once the reconciler has come by."""
        self._skipped += seconds
        subject = self._intent.subject
        await self.engine.observe(subject.effect_id, subject.effect_type)
        await self._read()
        return await self.outcome(), await self._made()

    async def outcome(self):
        return await self.engine.outcome(self.record.effect_id, self._caller.request_id)

    async def _read(self):
        self.record = (await self.engine.ledger.history(self._intent.subject.effect_id)).record

    async def _made(self):
        return [it for it in await self.provider.ids() if it not in self._before]

    def _happened(self, outcome, made):
        assert (outcome.kind, self.record.attention) == ("committed", None), outcome.message
        assert made == [outcome.receipt.destination_id], (made, outcome.receipt)
        return made[0]

    async def happens_once(self, **changes):
        """Returns the object's id."""
        return self._happened(*await self.run(**changes))

    async def then_happens_once(self):
        return self._happened(*await self.go_on())

    async def waits(self, **changes):
        """It is refused for now: neither failed nor in doubt."""
        outcome, made = await self.run(patience=3, **changes)
        assert (outcome.kind, made, self.record.attempts_in_doubt) == ("pending", [], []), (
            outcome.message
        )

    async def has_failed_later(self):
        outcome, made = await self.later()
        assert (outcome.kind, len(made)) == ("failed", 1), outcome.message
        assert self.record.attention

    async def has_succeeded(self):
        outcome, made = await self.later()
        self._happened(outcome, made)
        assert outcome.progress == "succeeded", outcome.message

    async def fails(self, **changes):
        outcome, made = await self.run(**changes)
        assert (outcome.kind, made) == ("failed", []), outcome.message


@asynccontextmanager
async def rig_for(provider, folder, adding=None, **env):
    """`adding` names a key that the recipe offers in a comment."""
    text = (RECIPES / f"{provider.recipe}.toml").read_text()
    if adding:
        text, count = re.subn(rf"^# (?={adding} = )", "", text, flags=re.MULTILINE)
        assert count == 1
    path = folder / "onceward.toml"
    path.write_text(text)
    for module in RECIPES.glob(f"{provider.recipe}.py"):
        shutil.copy(module, folder)
    async with FaultProxy(provider.url) as proxy:
        with pytest.MonkeyPatch.context() as patch:
            for name, value in {**provider.variables(proxy.url), **env}.items():
                patch.setenv(name, value)
            sys.modules.pop(provider.recipe, None)  # A module reads its variables when imported.
            rig = Rig(provider, proxy, path)
            await rig.engine.open()
            try:
                yield rig
            finally:
                await rig.engine.close()
