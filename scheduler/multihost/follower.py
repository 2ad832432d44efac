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

from heddle.core.config import WorkerConfig, digest_of
from heddle.core.errors import StartError
from heddle.scheduler.messages import HEARTBEAT_SECONDS, Load, Report
from heddle.scheduler.multihost.cluster import Cluster
from heddle.scheduler.multihost.connection import (
    ABSENT_SECONDS,
    KEY,
    Connection,
    Farewell,
    Hello,
    Relayed,
    torchrun_store,
    version,
)
from heddle.scheduler.supervision.processes import WorkerProcesses

log = logging.getLogger("heddle")


async def follow_front(cluster: Cluster, patience: float, resolve_model: Callable[[], WorkerConfig]) -> None:
    """Returns when the front says farewell, and raises if the front failed or is gone."""
    worker_config, digest, problem = None, "", None
    try:
        worker_config = await asyncio.to_thread(resolve_model)
        digest = await asyncio.to_thread(digest_of, worker_config)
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
            await asyncio.sleep(HEARTBEAT_SECONDS)
            continue
        line = Connection(*streams, patience)
        line.send(Hello(secret, cluster.host, version(), digest, problem))
        if farewell := await _obey(line, worker_config):
            if farewell.problem:
                raise StartError(f"The front has failed: {farewell.problem}")
            return
        log.warning("The link to the front is lost: trying again")
        deadline = time.monotonic() + ABSENT_SECONDS
        await asyncio.sleep(HEARTBEAT_SECONDS)
    raise StartError(problem or "The front on host 0 is gone.")


async def _obey(line: Connection, own: WorkerConfig | None) -> Farewell | None:
    def relay(life: int, rank: int, report: Report) -> None:
        line.send(Relayed(life, rank, report))

    crew = WorkerProcesses([])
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
                crew = WorkerProcesses([[] for _ in message.loads])
                loads = [Load(replace(load.worker_config, **local), load.place) for load in message.loads]
                crew.load(loads, functools.partial(relay, message.life))
        return None
    finally:
        await crew.dismiss()
