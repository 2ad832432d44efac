"""Fixtures that run `heddle bench`, and mock servers for it to measure."""

import json
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
from click.testing import CliRunner

from heddle.perf.cli.command import bench as command
from support import fetch

# A background job inherits ignored signals, and the command respects that.
PROGRAM = """
import signal
from heddle.perf.cli.command import bench
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.SIG_DFL)
bench()
"""


class Mock:
    """A process of mock_server.py."""

    def __init__(self):
        script = Path(__file__).with_name("mock_server.py")
        self.process = subprocess.Popen([sys.executable, script], stdout=subprocess.PIPE, text=True)
        self.url = self.process.stdout.readline().strip()

    def seen(self):
        """The bodies since the last call, without those that only warm the server up."""
        return [body for body in fetch(f"{self.url}/seen")[1] if body.get("seed") != 0]

    def __enter__(self):
        return self

    def __exit__(self, *_error):
        self.process.kill()
        self.process.communicate()


class Bench:
    """`heddle bench`. A dictionary among the arguments becomes JSON."""

    def words(self, arguments):
        return [json.dumps(word) if isinstance(word, dict) else str(word) for word in arguments]

    def __call__(self, *arguments, status=0):
        result = CliRunner().invoke(command, self.words(arguments), catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result

    def json(self, *arguments, status=0):
        return [json.loads(line) for line in self(*arguments, "--json", status=status).stdout.splitlines()]

    @contextmanager
    def start(self, *arguments, **pipes):
        with subprocess.Popen([sys.executable, "-P", "-c", PROGRAM, *self.words(arguments)], **pipes) as process:
            try:
                yield process
            finally:
                process.kill()


@pytest.fixture(scope="session")
def bench():
    return Bench()


@pytest.fixture(scope="session")
def two_mocks():
    with Mock() as first, Mock() as second:
        yield first, second


@pytest.fixture
def mocks(two_mocks):
    for each in two_mocks:
        each.seen()
    return two_mocks


@pytest.fixture
def mock(mocks):
    return mocks[0]


@pytest.fixture
def disposable_mock():
    """A mock that a test may kill."""
    with Mock() as own:
        yield own


@pytest.fixture
def prompts(tmp_path):
    def write(*texts):
        file = tmp_path / "prompts.jsonl"
        file.write_text("".join(json.dumps({"prompt": text}) + "\n" for text in texts))
        return file

    return write
