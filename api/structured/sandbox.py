"""Runs the programs that requests bring, templates and grammars, where they can harm nobody.

Either can loop, allocate or recurse without end, even while it is compiled. So a helper process loads what it needs
once, and forks a child with limits for each request. Lines of JSON pass over its standard input and output.
"""

import os
import resource
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress

import psutil

CPU_SECONDS = 1
MEMORY = 256 * 2**20
STACK = 2**20  # well below a thread's, so that what passes here cannot overflow a worker's
OVERRUN = f"it needs more than {CPU_SECONDS} s or {MEMORY // 2**20} MiB, or is nested too deeply"


class Sandbox:
    """One thread at a time may ask. The helper ends when its input closes, so it cannot outlive this process."""

    def __init__(self, module: str, *arguments: str) -> None:
        """The module calls `serve` when it is run."""
        self._command = [sys.executable, "-P", "-m", module, *arguments]
        self._helper: subprocess.Popen[bytes] | None = None
        self._closed = False
        self._lock = threading.Lock()  # since another thread closes it

    def start(self) -> subprocess.Popen[bytes]:
        with self._lock:
            if self._closed:
                raise RuntimeError("The sandbox is closed.")
            if not self._helper or self._helper.poll() is not None:
                self._helper = subprocess.Popen(
                    self._command,
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.DEVNULL,
                    process_group=0,
                )
            return self._helper

    def close(self) -> None:
        with self._lock, suppress(OSError):  # a request may still be in the pipe
            self._closed = True
            if self._helper and self._helper.poll() is None:
                with self._helper:  # closes the pipes, and waits
                    os.killpg(self._helper.pid, signal.SIGKILL)

    def ask(self, request: bytes) -> bytes | None:
        """None if the work overran a limit."""
        helper = self.start()
        assert helper.stdin and helper.stdout
        helper.stdin.write(request + b"\n")
        helper.stdin.flush()
        if not (line := helper.stdout.readline()):
            raise RuntimeError(f"The helper {self._command[3]} has ended.")
        return line.strip() or None


def serve(work: Callable[[bytes], bytes]) -> None:
    for line in sys.stdin.buffer:
        reading, writing = os.pipe()
        if not (child := os.fork()):
            with suppress(BaseException), open(writing, "wb") as pipe:
                _limit()
                pipe.write(work(line) + b"\n")
            os._exit(0)
        os.close(writing)
        with open(reading, "rb") as answer:
            result = answer.read()
        os.waitpid(child, 0)
        sys.stdout.buffer.write(result if result.endswith(b"\n") else b"\n")
        sys.stdout.buffer.flush()


def _limit() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + MEMORY,) * 2)
    resource.setrlimit(resource.RLIMIT_STACK, (STACK, STACK))
    signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)  # its signal kills, even inside one long multiplication
