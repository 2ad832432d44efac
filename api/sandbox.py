"""Renders the templates that requests bring.

Jinja's sandbox keeps a template away from Python, but not from looping or allocating without end, even while it is
compiled. So a helper process, run as `python -m heddle.api.sandbox FOLDER`, loads the tokenizer once and forks a child
with limits for each request. Lines of JSON pass over its standard input and output.
"""

import os
import resource
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec
import psutil

from heddle.api.errors import ApiError
from heddle.api.job import Chat, Message
from heddle.api.templates import Template, render
from heddle.core.errors import TemplateError

if TYPE_CHECKING:
    from heddle.core.tokenizer import Tokenizer

CPU_SECONDS = 1
MEMORY = 256 * 2**20


class Sandbox:
    """For one thread at a time. The helper ends when its input closes, so it cannot outlive the server."""

    def __init__(self, folder: str) -> None:
        self._command = [sys.executable, "-P", "-m", __name__, folder]
        self._helper = self._start()

    def render(self, chat: Chat) -> list[int]:
        if self._helper.poll() is not None:
            self._helper = self._start()
        assert self._helper.stdin and self._helper.stdout
        self._helper.stdin.write(msgspec.json.encode(chat) + b"\n")
        self._helper.stdin.flush()
        if isinstance(result := msgspec.json.decode(self._helper.stdout.readline(), type=list[int] | str), str):
            raise TemplateError(result)
        return result

    def _start(self) -> subprocess.Popen[bytes]:
        pipe = subprocess.PIPE
        return subprocess.Popen(self._command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, process_group=0)


def _render_within_limits(line: bytes, tokenizer: "Tokenizer") -> list[int] | str:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + MEMORY,) * 2)
    signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)  # its signal kills, even inside one long multiplication
    try:
        chat = msgspec.json.decode(line, type=Chat)
        return render(Template(chat.template or ""), chat, tokenizer)
    except (TemplateError, ApiError) as error:
        return str(error)


def main() -> None:
    from heddle.core.tokenizer import Tokenizer

    tokenizer = Tokenizer(Path(sys.argv[1]))
    render(Template("."), Chat([Message("user", "")]), tokenizer)  # so that no child pays for Jinja's imports
    for line in sys.stdin.buffer:
        reading, writing = os.pipe()
        if not (child := os.fork()):
            with suppress(BaseException), open(writing, "wb") as pipe:
                pipe.write(msgspec.json.encode(_render_within_limits(line, tokenizer)) + b"\n")
            os._exit(0)
        os.close(writing)
        with open(reading, "rb") as answer:
            result = answer.read()
        os.waitpid(child, 0)
        if not result.endswith(b"\n"):
            result = msgspec.json.encode(f"it needs more than {CPU_SECONDS} s or {MEMORY // 2**20} MiB") + b"\n"
        sys.stdout.buffer.write(result)
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    main()
