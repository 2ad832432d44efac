"""A rank's end of the socket to its supervisor."""

import os
import select
import socket
import threading
import time
from collections.abc import Callable

from heddle.scheduler import messages
from heddle.scheduler.messages import HEADER, HEARTBEAT_SECONDS, Command, Report


class Channel:
    """Once the supervisor is gone there is nothing to finish, so the process just exits."""

    def __init__(self, channel: socket.socket) -> None:
        self._channel, self._sending = channel, threading.Lock()
        self._received = bytearray()
        self._poll = select.poll()
        self._poll.register(channel, select.POLLIN)
        self._bell, self._ringer = os.pipe()
        self._poll.register(self._bell, select.POLLIN)
        self.turns = 0
        self.progress: Callable[[], int] = lambda: 0
        threading.Thread(target=self._pulse, name="pulse", daemon=True).start()

    def send(self, report: Report) -> None:
        try:
            with self._sending:
                self._channel.sendall(messages.frame(report))
        except ConnectionError:
            os._exit(0)

    def wake(self) -> None:
        """End the wait of `receive`, from any thread."""
        os.write(self._ringer, b"!")

    def receive(self, wait: bool) -> list[Command]:
        """All orders that have arrived. With `wait`, it waits for some, but for no longer than a pulse."""
        self.turns += 1
        orders: list[Command] = []
        while ready := dict(self._poll.poll(1000 * HEARTBEAT_SECONDS if wait and not orders else 0)):
            if self._bell in ready:
                os.read(self._bell, 2**16)
                wait = False
                continue
            try:
                self._received += self._channel.recv(2**16) or os._exit(0)
            except ConnectionError:
                os._exit(0)
            while len(self._received) >= (end := HEADER + int.from_bytes(self._received[:HEADER])):
                orders += messages.decode_commands(self._received[HEADER:end])
                del self._received[:end]
        return orders

    def _pulse(self) -> None:
        while True:
            self.send(messages.Heartbeat(self.turns + self.progress()))
            time.sleep(HEARTBEAT_SECONDS)
