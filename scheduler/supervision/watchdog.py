"""One life of the ranks, from their start to the first of them that dies or hangs."""

import asyncio
import os
import socket
from contextlib import ExitStack

from msgspec.structs import replace

from heddle.core.config import RankPlacement, WorkerConfig
from heddle.scheduler.messages import HEARTBEAT_SECONDS, Failure, Heartbeat, Load, Loading, Ready, Report, StepOutput
from heddle.scheduler.multihost.cluster import Cluster
from heddle.scheduler.multihost.leader import Leader
from heddle.scheduler.supervision.processes import Hearer, WorkerProcesses

LOADING_SECONDS = 300  # without progress while loading, since imports and compiles report none


class Watchdog:
    def __init__(self, cluster: Cluster, hosts: Leader, hang_seconds: float) -> None:
        self.end: asyncio.Future[Failure] = asyncio.get_running_loop().create_future()
        self.is_ready = False
        self.still = 0.0  # seconds since any rank advanced
        self._cluster, self._hosts, self._hang_seconds = cluster, hosts, hang_seconds
        self._silent, self._progress = [0.0] * cluster.ranks, [0] * cluster.ranks
        self._store_socket = self._shared_memory = None
        self._store_port = 0
        with ExitStack() as stack:  # the processes keep their own copies of these
            if cluster.ranks > 1:
                store = stack.enter_context(
                    hosts.listener() if cluster.hosts > 1 else socket.create_server(("127.0.0.1", 0))
                )
                self._store_socket, self._store_port = store.fileno(), store.getsockname()[1]
                if cluster.hosts == 1 and hasattr(os, "memfd_create"):
                    self._shared_memory = os.memfd_create("heddle")
                    stack.callback(os.close, self._shared_memory)
            shared = [] if self._shared_memory is None else [self._shared_memory]
            first = shared if self._store_socket is None else [*shared, self._store_socket]
            self.crew = WorkerProcesses([shared if rank else first for rank in cluster.ranks_of(0)])

    async def run(self, worker_config: WorkerConfig, hear: Hearer) -> Failure:
        """`hear` gets rank 0's reports. Every host has to be present."""

        def heard(rank: int, report: Report) -> None:
            if not self.end.done() and self._note(rank, report) and rank == 0:
                hear(rank, report)

        self.crew.load(self._loads(0, worker_config), heard)
        self._hosts.launch([self._loads(host, worker_config) for host in range(1, self._cluster.hosts)], heard)
        while not self.end.done():
            await asyncio.wait([self.end], timeout=HEARTBEAT_SECONDS)
            self._tick()
        return self.end.result()

    def _loads(self, host: int, worker_config: WorkerConfig) -> list[Load]:
        local, (front, own) = self._cluster.ranks_of(host), self._hosts.addresses(host)
        place = RankPlacement(
            ranks=self._cluster.ranks,
            first_local=local.start,
            local_count=len(local),
            address=own,
            store=(front, self._store_port),
            shared_memory=self._shared_memory,
        )
        return [
            Load(worker_config, replace(place, rank=rank, store_socket=None if rank else self._store_socket))
            for rank in local
        ]

    def _note(self, rank: int, report: Report) -> bool:
        """Whether the report is of interest beyond this class."""
        self._silent[rank] = 0
        match report:
            case Failure(reason, final):
                self._lose(rank, reason, final)
            case Heartbeat(progress) if progress != self._progress[rank]:
                self._progress[rank], self.still = progress, 0
            case Loading():
                self.still = 0
            case Ready() | StepOutput():
                self.is_ready, self.still = True, 0
        return not isinstance(report, Failure | Heartbeat)

    def _tick(self) -> None:
        """Counts ticks and not the clock, so that pausing the whole server does not look like a hang."""
        self._silent = [seconds + HEARTBEAT_SECONDS for seconds in self._silent]
        self.still += HEARTBEAT_SECONDS
        limit = self._hang_seconds if self.is_ready else max(self._hang_seconds, LOADING_SECONDS)
        if (longest := max(self._silent)) > limit:
            self._lose(self._silent.index(longest), f"was silent for {longest:.0f} seconds")
        elif self.still > limit:
            self._lose(0, f"made no progress for {self.still:.0f} seconds")

    def _lose(self, rank: int, reason: str, final: bool = False) -> None:
        if not self.end.done():
            who = f"Rank {rank}" if self._cluster.ranks > 1 else "The engine"
            self.is_ready = False
            self.end.set_result(Failure(reason if final else f"{who} {reason}.", final))
