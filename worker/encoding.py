"""The jobs that keep a ledger under the client's payload codec."""

import asyncio
import json
import logging

from onceward.activities.routes import Routes
from onceward.ledger import Ledger, codec, job_runs, plain_payloads, salts
from onceward.worker.supervisor import Job

log = logging.getLogger("onceward.codec")
CHECK_EVERY = 60.0
# A pass finds work again only after a deploy in which some workers' codec did not encode yet.
PASS_EVERY = 86400.0


class Encoder:
    def __init__(self, ledger: Ledger, routes: Routes) -> None:
        self._ledger, self._routes = ledger, routes

    @property
    def jobs(self) -> list[Job]:
        passes = [Job("plain payloads", self._passes)] * self._ledger.codec.present
        return [Job("payload codec", self.check, CHECK_EVERY), *passes]

    async def check(self) -> None:
        """It fails while the codec does or is lacking, which is how that comes to be reported."""
        for effect_type in self._routes.names:
            await self._ledger.salt(effect_type)
        await self._ledger.codec.encode_checked(salts.new())

    async def _passes(self) -> None:
        while True:
            await self.encode_what_is_due()
            await asyncio.sleep(PASS_EVERY / 24)

    async def encode_what_is_due(self) -> None:
        ledger = self._ledger
        for effect_type in self._routes.names:
            name = f"encode {effect_type}"
            last = (await ledger.read(job_runs.last_runs)).get(name, 0)
            if await self._renew(effect_type) and abs(await ledger.now() - last) >= PASS_EVERY:
                await self._encode_plain(effect_type)
                await ledger.run(job_runs.record_run, name)

    async def _renew(self, effect_type: str) -> bool:
        """Put the salt under the current key, or no older could be retired. False with no salt."""
        ledger = self._ledger
        if not (salt := await ledger.salt(effect_type)):
            return False
        stored = await ledger.read(salts.read, effect_type)
        body = await ledger.codec.encode_checked(json.dumps(salt))
        await ledger.run(salts.store, effect_type, body, stored)
        return codec.is_encoded(body)

    async def _encode_plain(self, effect_type: str) -> None:
        ledger, total = self._ledger, 0
        after: int | None = 0
        while after is not None:
            plain, after = await ledger.read(plain_payloads.page, effect_type, after)
            if bodies := await codec.each(ledger.codec.encode_checked, [it.body for it in plain]):
                encoded = [it._replace(body=bodies[it.body]) for it in plain]
                await ledger.run(plain_payloads.replace, encoded)
                total += len(encoded)
                await asyncio.sleep(0.01)  # SQLite has no queue for its lock, so others need a gap.
        if total:
            await ledger.run(lambda database: database.drop_old_pages())
            log.info("%s: encoded %d payload(s) that were stored plain", effect_type, total)
