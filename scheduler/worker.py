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
from heddle.core.plan import PAGE, Runner, Sampling
from heddle.scheduler import messages
from heddle.scheduler.budget import Pace
from heddle.scheduler.channel import Link
from heddle.scheduler.grammars import GrammarGate
from heddle.scheduler.messages import PULSE_SECONDS, Cancel, Load, Loading, Lost, Pause, Task, Update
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
    link: Link, gate: GrammarGate, scheduler: Scheduler | TextQueue, step: Callable[[], tuple[list[Update], bool]]
) -> NoReturn:
    busy, stats = False, scheduler.stats
    while True:
        orders, ended = gate.sift(received := link.receive(wait=not busy))
        ended += [Update(order.id, [], [], 0, 0, "paused") for order in received if isinstance(order, Pause)]
        for order in orders:
            if isinstance(order, Task):
                scheduler.add(order)
            elif isinstance(order, Cancel):
                scheduler.cancel(order.id)
        updates, busy = step()
        if updates or ended or stats != scheduler.stats:
            link.send(messages.Step(ended + updates, stats := scheduler.stats))


def try_one_step(runner: Runner) -> None:
    """So that the server is only called ready once it has generated a token."""
    trial = Scheduler(pages=1, slots=1, step_tokens=1)
    trial.add(Task(id=0, tokens=bytes(4), prompt_length=1, max_tokens=1, scored=1, sampling=Sampling()))
    runner.launch(trial.plan())
    if runner.collect()[0].broken:
        raise StartError(DAMAGED)


def work(link: Link) -> NoReturn:
    # These take seconds to import. By now the process ends with the front, which is meanwhile reading the tokenizer.
    from heddle.core import self_check
    from heddle.core.distributed import broadcast
    from heddle.core.distributed.group import Group
    from heddle.core.pooling import Embedder
    from heddle.core.runner import ModelRunner
    from heddle.core.speculative.controller import Guesser

    while not (orders := link.receive(wait=True)):
        pass
    [order] = orders
    assert isinstance(order, Load)
    setup, group, findings = order.setup, Group(order.place, order.setup.device), None

    def on_progress(stage: str, share: float) -> None:
        link.send(Loading(stage, share))

    if setup.examine:
        backend, capacity, findings = self_check.examine(setup, group, on_progress)
    else:
        backend, capacity = self_check.load_checked(setup, group, on_progress)
    gc.freeze()  # a full collection over torch's and Numba's objects would stall a step
    link.progress = backend.progress
    if group.rank:
        broadcast.follow(backend, group)
    leader, gate = broadcast.Leader(backend, group) if group.size > 1 else backend, GrammarGate(setup, link.wake)
    ready = messages.Ready(capacity.context, capacity.pages * PAGE, backend.arithmetic, backend.draft, findings)
    if setup.architecture.encoding:
        if not (encode := Embedder(leader, setup).run)([([0], 1)])[0]:
            raise StartError(DAMAGED)
        link.send(ready)
        serve(link, gate, texts := TextQueue(encode, capacity.slots, capacity.rows), texts.advance)
    guesser = Guesser(leader) if setup.guesses else None
    try_one_step(runner := ModelRunner(leader, guesser))
    link.send(ready)
    shape = setup.architecture
    # There attention has half as many products as the weights have, and it runs at about half their speed.
    depth = shape.parameters / (4 * shape.layers * shape.heads * shape.head_dim)
    pace = Pace(depth, math.inf if setup.device == "cuda" else 0)  # a GPU's full step is seldom too long
    scheduler = Scheduler(capacity.pages, capacity.slots, backend.step_tokens, pace, setup.guesses)
    serve(link, gate, scheduler, functools.partial(advance, scheduler, runner, backend.runs_ahead))


def main() -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # systemd sends it to every process, and requests have yet to finish
    if sys.platform == "linux":  # a stopped process would not notice its socket closing
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    link = Link(socket.socket(fileno=int(sys.argv[1])))
    try:
        work(link)
    except StartError as error:
        link.send(Lost(str(error), final=True))
    except Exception as error:
        # Most often another rank has died, which is the cause to report. This process is then ended while it waits.
        time.sleep(PULSE_SECONDS)
        traceback.print_exc()
        link.send(Lost(f"failed with {type(error).__name__}: {one_line(error)[:300]}"))
    os._exit(1)


if __name__ == "__main__":
    main()
