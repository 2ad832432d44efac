"""The files of `logging_session`: `session_NAME/input_K` and `output_K`, under a folder for each caller."""

import os
import re
from pathlib import Path

MAX_NAME = 200  # bytes; file systems allow 255
MAX_REMEMBERED = 1024  # sessions whose next number is kept in memory

# An agent's prompt has its examples before this line, and only what follows is logged.
_MARKER = re.compile(r"Now begin for real![ \t]*\r?\n")


def file_name(text: str) -> str:
    """Escapes the text into one ordinary component of a path. Different texts give different names."""
    return re.sub(r"^\.|[%/\\\x00-\x1f\x7f]", lambda match: f"%{ord(match[0]):02X}", text)


class SessionLog:
    def __init__(self, root: Path) -> None:
        root.mkdir(0o700, parents=True, exist_ok=True)
        self._root = root
        self._next: dict[Path, int] = {}

    def write(self, caller: str, session: str, prompt: str, answer: str) -> None:
        folder = self._root / file_name(caller) / f"session_{file_name(session)}"
        folder.mkdir(0o700, parents=True, exist_ok=True)
        # The number is forgotten until both files are written, so that the folder is listed again after any failure.
        number = self._next.pop(folder, None) or _first_unused(folder)
        question = _MARKER.split(prompt, 1)[-1]
        for kind, text in ("input", question), ("output", answer):
            with (folder / f"{kind}_{number}").open("xb") as file:
                file.write(text.encode())
        if len(self._next) < MAX_REMEMBERED:
            self._next[folder] = number + 1


def _first_unused(folder: Path) -> int:
    matches = (re.fullmatch(r"(?:input|output)_(\d+)", name) for name in os.listdir(folder))
    return max((int(match[1]) + 1 for match in matches if match), default=0)
