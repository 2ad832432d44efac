"""The supervisor of a host other than the first. It starts and ends its ranks when the front says so.

When the link falls silent, it ends them and keeps trying to connect again.
"""

import asyncio
import functools
import logging
import os
import time
from collections.abc import Callable
from contextlib import aclosing
from typing import Any

from msgspec.structs import replace

from heddle.core.config import Setup, digest_of
from heddle.core.errors import StartError
from heddle.scheduler.messages import PULSE_SECONDS, Load, Report
from heddle.scheduler.multihost.cluster import Cluster
from heddle.scheduler.multihost.connection import (
    ABSENT_SECONDS,
    KEY,
    Farewell,
    Hello,
    Line,
    Relayed,
    torchrun_store,
    version,
)
from heddle.scheduler.supervision.processes import Crew

log = logging.getLogger("heddle")


async def follow_front(cluster: Cluster, patience: float, read_setup: Callable[[], Setup]) -> None:
    """Returns when the front says farewell, and raises if the front failed or is gone."""
    setup, digest, problem = None, "", None
    try:
        setup = await asyncio.to_thread(read_setup)
        digest = await asyncio.to_thread(digest_of, setup)
    except StartError as error:
        problem = str(error)
    port, secret = (await asyncio.to_thread(torchrun_store, lambda store: store.get(KEY))).decode().split()
    log.info("Host %d of %d has the ranks %s", cluster.host, cluster.hosts, list(cluster.ranks_of(cluster.host)))
    deadline = time.monotonic() + ABSENT_SECONDS
    while time.monotonic() < deadline:
        try:
            streams = await asyncio.wait_for(asyncio.open_connection(os.environ["MASTER_ADDR"], int(port)), 2)
        except ConnectionRefusedError:
            break
        except OSError:
            await asyncio.sleep(PULSE_SECONDS)
            continue
        line = Line(*streams, patience)
        line.send(Hello(secret, cluster.host, version(), digest, problem))
        if farewell := await _obey(line, setup):
            if farewell.problem:
                raise StartError(f"The front has failed: {farewell.problem}")
            return
        log.warning("The link to the front is lost: trying again")
        deadline = time.monotonic() + ABSENT_SECONDS
        await asyncio.sleep(PULSE_SECONDS)
    raise StartError(problem or "The front on host 0 is gone.")


async def _obey(line: Line, own: Setup | None) -> Farewell | None:
    def relay(life: int, rank: int, report: Report) -> None:
        line.send(Relayed(life, rank, report))

    crew = Crew([])
    try:
        async with aclosing(line.messages()) as messages:
            async for message in messages:
                if isinstance(message, Farewell):
                    return message
                assert own
                await crew.dismiss()
                local: dict[str, Any] = {
                    "folder": own.folder,
                    "stamp": own.stamp,
                    "adapters": own.adapters,
                    "threads": own.threads,
                }
                crew = Crew([[] for _ in message.loads])
                loads = [Load(replace(load.setup, **local), load.place) for load in message.loads]
                crew.load(loads, functools.partial(relay, message.life))
        return None
    finally:
        await crew.dismiss()
