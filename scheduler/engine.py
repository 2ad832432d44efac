"""The engine's process: loads the model, then steps it for as long as the front lives.

Run as `python -m heddle.scheduler.engine FD`, where FD is a socket to the front.
"""

import gc
import os
import select
import socket
import sys
import threading
import time
from collections.abc import Callable

from heddle.core.errors import StartError
from heddle.core.plan import PAGE, Plan, Runner, Sampling
from heddle.scheduler import messages
from heddle.scheduler.messages import HEADER, PULSE_SECONDS, Cancel, Load, Loading, Order, Report, Task
from heddle.scheduler.scheduler import STEP_TOKENS, Scheduler


class Link:
    """The engine's end of the socket. Once the front is gone there is nothing to finish, so the process just exits."""

    def __init__(self, channel: socket.socket) -> None:
        self._channel, self._sending = channel, threading.Lock()
        self._received = bytearray()
        self._poll = select.poll()
        self._poll.register(channel, select.POLLIN)
        self.turns = 0
        self.progress: Callable[[], int] = lambda: 0
        threading.Thread(target=self._pulse, name="pulse", daemon=True).start()

    def send(self, report: Report) -> None:
        try:
            with self._sending:
                self._channel.sendall(messages.frame(report))
        except ConnectionError:
            os._exit(0)

    def receive(self, wait: bool) -> list[Order]:
        """All orders that have arrived. With `wait`, it waits for some, but for no longer than a pulse."""
        self.turns += 1
        orders: list[Order] = []
        while self._poll.poll(1000 * PULSE_SECONDS if wait and not orders else 0):
            try:
                self._received += self._channel.recv(2**16) or os._exit(0)
            except ConnectionError:
                os._exit(0)
            while len(self._received) >= (end := HEADER + int.from_bytes(self._received[:HEADER])):
                orders += messages.decode_orders(self._received[HEADER:end])
                del self._received[:end]
        return orders

    def _pulse(self) -> None:
        while True:
            self.send(messages.Pulse(self.turns + self.progress()))
            time.sleep(PULSE_SECONDS)


def serve(link: Link, scheduler: Scheduler, runner: Runner) -> None:
    plan: Plan = []
    stats = scheduler.stats
    while True:
        for order in link.receive(wait=not plan):
            if isinstance(order, Task):
                scheduler.add(order)
            elif isinstance(order, Cancel):
                scheduler.cancel(order.id)
        updates = []
        if plan := scheduler.plan():
            runner.launch(plan)
            updates = scheduler.record(runner.collect())
        if updates or stats != scheduler.stats:
            link.send(messages.Step(updates, stats := scheduler.stats))


def try_one_step(runner: Runner) -> None:
    """So that the server is only called ready once it has generated a token."""
    trial = Scheduler(pages=1, slots=1)
    trial.add(Task(id=0, tokens=bytes(4), prompt_length=1, max_tokens=1, scored=1, sampling=Sampling()))
    runner.launch(trial.plan())
    if runner.collect()[0].broken:
        raise StartError("The model's logits are not numbers: its weights are probably damaged.")


def main() -> None:
    link = Link(socket.socket(fileno=int(sys.argv[1])))
    # These take seconds to import. By now the process ends with the front, which is meanwhile reading the tokenizer.
    from heddle.core import loader
    from heddle.core.runner import ModelRunner

    while not (orders := link.receive(wait=True)):
        pass
    assert isinstance(orders[0], Load)
    try:
        backend, capacity = loader.load(orders[0].setup, STEP_TOKENS, lambda *stage: link.send(Loading(*stage)))
        try_one_step(runner := ModelRunner(backend))
    except StartError as error:
        return link.send(messages.Refused(str(error)))
    gc.freeze()  # a full collection over torch's and Numba's objects would stall a step
    link.progress = backend.progress
    link.send(messages.Ready(capacity.context, capacity.pages * PAGE, backend.arithmetic))
    serve(link, Scheduler(capacity.pages, capacity.slots), runner)


if __name__ == "__main__":
    main()
