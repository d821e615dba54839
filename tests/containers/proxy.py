"""The fault proxy as a container: traffic on port 9000, its faults and its log on 9001."""

import asyncio

import uvicorn
from fastapi import FastAPI

from onceward.testing.proxy import Action, Fault, FaultProxy

proxy = FaultProxy("http://reference:9000", host="0.0.0.0", port=9000)
app = FastAPI()


@app.post("/faults")
async def add(fault: dict):
    proxy.add(Fault(**{**fault, "action": Action(fault["action"])}))


@app.get("/log")
async def log(marker: str):
    return [
        {**vars(each), "fault": each.fault and each.fault.action}
        for each in proxy.log
        if each.mentions(marker)
    ]


async def main():
    async with proxy:
        await uvicorn.Server(uvicorn.Config(app, "0.0.0.0", 9001, access_log=False)).serve()


if __name__ == "__main__":
    asyncio.run(main())
