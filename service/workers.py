"""Settings for the Temporal workers that Onceward runs itself."""

import asyncio
import signal
from datetime import timedelta
from typing import Any

from temporalio.client import Client
from temporalio.worker import Worker


def worker_for(client: Client, task_queue: str, **options: Any) -> Worker:
    return Worker(
        client,
        task_queue=task_queue,
        # By default a dead worker keeps its workflows to itself for ten seconds.
        sticky_queue_schedule_to_start_timeout=timedelta(seconds=1),
        # Leaves room for a late heartbeat on a busy machine.
        max_heartbeat_throttle_interval=timedelta(seconds=1),
        **options,
    )


def stop_signal() -> asyncio.Event:
    """Set on SIGTERM or Ctrl-C."""
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    return stop
