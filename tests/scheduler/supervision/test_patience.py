"""What is waited for, and for how long. GPUs and their driver are played by stand-ins."""

import asyncio
import socket
import subprocess
import sys
from datetime import timedelta
from unittest.mock import Mock

import pytest
from torch import distributed

from heddle.core.config import RankPlacement
from heddle.core.distributed.group import ProcessGroup
from heddle.scheduler.messages import HEADER, HEARTBEAT_SECONDS, Heartbeat, Ready, decode_report
from heddle.scheduler.supervision.processes import WorkerProcesses
from heddle.scheduler.supervision.watchdog import Watchdog

WORKER_WITH_A_BUSY_GPU = """
import socket, threading
from heddle.scheduler.channel import Channel
channel = Channel(socket.socket(fileno=0))
channel.backend_progress = lambda: 7
channel.gpu_is_idle = lambda: False
threading.Event().wait()
"""


def serving(ranks):
    watchdog = Watchdog(ranks, hang_seconds=10)
    watchdog.observe(0, Ready(64, 64, ""))
    return watchdog


def run_for(seconds, watchdog, heartbeats):
    """The reason for a restart, if there is one by then."""
    for _ in range(int(seconds / HEARTBEAT_SECONDS)):
        for rank, heartbeat in enumerate(heartbeats):
            watchdog.observe(rank, heartbeat)
        if hang := watchdog.tick():
            return hang[1].reason
    return None


def test_a_worker_tells_that_its_gpu_is_busy():
    ours, theirs = socket.socketpair()
    with ours, theirs, subprocess.Popen([sys.executable, "-P", "-c", WORKER_WITH_A_BUSY_GPU], stdin=theirs) as worker:
        try:
            stream = ours.makefile("rb")
            reports = (decode_report(stream.read(int.from_bytes(stream.read(HEADER)))) for _ in range(120))
            assert Heartbeat(7, gpu_busy=True) in reports
        finally:
            worker.kill()


def test_gpu_steps_of_100_seconds_are_no_stall():
    watchdog = serving(ranks=2)
    for step in range(1, 4):
        assert not run_for(100, watchdog, [Heartbeat(step, gpu_busy=True)] * 2)
        assert watchdog.stalled_seconds == 0


@pytest.mark.parametrize(
    ("gpus_busy", "seconds", "reason"),
    [
        ([True, True], 131, "made no progress for 130 seconds"),
        ([True, False], 11, "made no progress for 10 seconds"),
        ([True], 11, "was silent for 10 seconds"),
    ],
    ids=["a kernel never ends", "a GPU waits for a rank that hangs", "a rank falls silent"],
)
def test_a_busy_gpu_hides_no_hang(gpus_busy, seconds, reason):
    assert run_for(seconds, serving(ranks=2), [Heartbeat(0, busy) for busy in gpus_busy]) == reason


def test_a_worker_that_cannot_be_killed_is_left_behind(monkeypatch, caplog):
    monkeypatch.setattr(subprocess, "Popen", lambda *_, **__: Mock(pid=4242, poll=lambda: None))
    asyncio.run(WorkerProcesses([[]]).stop(seconds=0.01))
    assert "Process 4242 was killed but has not ended" in caplog.text


def test_a_rank_waits_for_days_for_one_that_loads_slowly(monkeypatch):
    """NCCL's first collective waits in the store, with the store's own timeout."""
    store_class = distributed.TCPStore
    monkeypatch.setattr(distributed, "TCPStore", lambda *a, **k: store_class(*a, **k, wait_for_workers=False))
    monkeypatch.setattr(distributed, "init_process_group", initialize := Mock())
    for variable in "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME":
        monkeypatch.setenv(variable, "")  # so that it is put back
    listener = socket.create_server(("127.0.0.1", 0))
    ProcessGroup(RankPlacement(ranks=2, local_count=2, store=listener.getsockname(), store_socket=listener.detach()))
    options = initialize.call_args.kwargs
    assert min(options["store"].timeout, options["timeout"]) > timedelta(days=1)
