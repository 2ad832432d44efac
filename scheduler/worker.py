"""A rank's process. It loads its shard; then rank 0 schedules and steps the model, and the others follow it.

Run as `python -m heddle.scheduler.worker FD`, where FD is a socket to the supervisor.
"""

import ctypes
import functools
import gc
import math
import os
import signal
import socket
import sys
import time
import traceback
from collections.abc import Callable
from typing import NoReturn

from heddle.core.errors import StartError, one_line
from heddle.core.plan import PAGE_SIZE, Runner, SamplingParams
from heddle.scheduler import messages
from heddle.scheduler.budget import Pace
from heddle.scheduler.channel import Channel
from heddle.scheduler.grammars import GrammarGate
from heddle.scheduler.messages import HEARTBEAT_SECONDS, Cancel, Failure, Load, Loading, Pause, Task, Update
from heddle.scheduler.scheduler import Scheduler
from heddle.scheduler.texts import TextQueue

PR_SET_PDEATHSIG = 1
DAMAGED = "The model's results are not numbers: its weights are probably damaged."


def advance(scheduler: Scheduler, runner: Runner, ahead: bool) -> tuple[list[Update], bool]:
    """Launch a step, and take in one: with `ahead`, the one before it. Also tells whether there was any work."""
    if plan := scheduler.plan():
        runner.launch(plan)
    if scheduler.steps_in_flight > (ahead and bool(plan)):
        return scheduler.record(runner.collect()), True
    return [], bool(plan)


def serve(
    channel: Channel, gate: GrammarGate, scheduler: Scheduler | TextQueue, step: Callable[[], tuple[list[Update], bool]]
) -> NoReturn:
    busy, stats = False, scheduler.stats
    while True:
        orders, ended = gate.sift(received := channel.receive(wait=not busy))
        ended += [Update(order.id, [], [], 0, 0, "paused") for order in received if isinstance(order, Pause)]
        for order in orders:
            if isinstance(order, Task):
                scheduler.add(order)
            elif isinstance(order, Cancel):
                scheduler.cancel(order.id)
        updates, busy = step()
        if updates or ended or stats != scheduler.stats:
            channel.send(messages.StepOutput(ended + updates, stats := scheduler.stats))


def try_one_step(runner: Runner) -> None:
    """So that the server is only called ready once it has generated a token."""
    trial = Scheduler(pages=1, slots=1, step_tokens=1)
    trial.add(Task(id=0, tokens=bytes(4), prompt_length=1, max_tokens=1, logprobs_from=1, sampling=SamplingParams()))
    runner.launch(trial.plan())
    if runner.collect()[0].broken:
        raise StartError(DAMAGED)


def work(channel: Channel) -> NoReturn:
    # These take seconds to import. By now the process ends with the front, which is meanwhile reading the tokenizer.
    from heddle.core import self_check
    from heddle.core.distributed import broadcast
    from heddle.core.distributed.group import ProcessGroup
    from heddle.core.pooling import Embedder
    from heddle.core.runner import ModelRunner
    from heddle.core.speculative.controller import SpeculationController

    while not (orders := channel.receive(wait=True)):
        pass
    [order] = orders
    assert isinstance(order, Load)
    worker_config, group, self_check_report = (
        order.worker_config,
        ProcessGroup(order.place, order.worker_config.device),
        None,
    )

    def on_progress(stage: str, share: float) -> None:
        channel.send(Loading(stage, share))

    if worker_config.examine:
        backend, capacity, self_check_report = self_check.examine(worker_config, group, on_progress)
    else:
        backend, capacity = self_check.load_checked(worker_config, group, on_progress)
    gc.freeze()  # a full collection over torch's and Numba's objects would stall a step
    channel.progress = backend.progress
    if group.rank:
        broadcast.follow(backend, group)
    leader, gate = (
        broadcast.BroadcastingBackend(backend, group) if group.size > 1 else backend,
        GrammarGate(worker_config, channel.wake),
    )
    ready = messages.Ready(
        capacity.context, capacity.pages * PAGE_SIZE, backend.arithmetic, backend.draft, self_check_report
    )
    if worker_config.model.pooler:
        if not (encode := Embedder(leader, worker_config).run)([([0], 1)])[0]:
            raise StartError(DAMAGED)
        channel.send(ready)
        serve(channel, gate, texts := TextQueue(encode, capacity.slots, capacity.rows), texts.advance)
    guesser = SpeculationController(leader) if worker_config.speculates else None
    try_one_step(runner := ModelRunner(leader, guesser))
    channel.send(ready)
    shape = worker_config.model
    # There attention has half as many products as the weights have, and it runs at about half their speed.
    depth = shape.parameters / (4 * shape.layers * shape.heads * shape.head_dim)
    pace = Pace(depth, math.inf if worker_config.device == "cuda" else 0)  # a GPU's full step is seldom too long
    scheduler = Scheduler(capacity.pages, capacity.slots, backend.step_tokens, pace, worker_config.speculates)
    serve(channel, gate, scheduler, functools.partial(advance, scheduler, runner, backend.runs_ahead))


def main() -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # systemd sends it to every process, and requests have yet to finish
    if sys.platform == "linux":  # a stopped process would not notice its socket closing
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    channel = Channel(socket.socket(fileno=int(sys.argv[1])))
    try:
        work(channel)
    except StartError as error:
        channel.send(Failure(str(error), final=True))
    except Exception as error:
        # Most often another rank has died, which is the cause to report. This process is then ended while it waits.
        time.sleep(HEARTBEAT_SECONDS)
        traceback.print_exc()
        channel.send(Failure(f"failed with {type(error).__name__}: {one_line(error)[:300]}"))
    os._exit(1)


if __name__ == "__main__":
    main()
