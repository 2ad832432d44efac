"""What the command line refuses before any load is sent, and what it imports."""

import subprocess
import sys

import pytest


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ("--clients=0", "a whole number above 0"),
        ("--rate=nan", "a number above 0"),
        ("--prompt-tokens=1,024", "a list such as 100,8000"),
        ("--new-tokens=9-3", "a range such as"),
        ("--extra=[1]", "a JSON object"),
        ("--output=absent/run.json", "a folder that exists"),
        ("--output=same --report=./same", "a file of its own"),
        ("--rate=1 --clients=2", "not both"),
        ("--seconds=3", "goes with --rate"),
        ("--no-stream --max-first-token=5", "need a stream"),
        ("--dialect=wizardlm --stream", "has no streams"),
        ("--dialect=chat --token-ids", "needs the completions dialect"),
        ("--turns=2 --token-ids", "answers come as text"),
        ("-w images --dialect=completions", "cannot carry images. Give --dialect one of chat, responses,"),
        ("-w images --dialect=wizardlm", "cannot carry images"),
        ("-w images --token-ids", "part of a message"),
        ("-w images --shared-tokens=9", "starts with a new picture"),
        ("-w images --image-size=640", "such as 640x480"),
        ("-w images --image-size=9000x1", "sides up to 8192"),
        ("--image-size=640x480", "goes with -w images"),
    ],
)
def test_a_bad_option_is_refused_with_its_reason(bench, mock, flags, complaint):
    assert complaint in bench(mock.url, *flags.split(), status=2).stderr


@pytest.mark.parametrize("url", ["ftp://127.0.0.1", "127.0.0.1:port", "http://", "http://[::1"])
def test_what_is_no_url_is_refused(bench, url):
    assert "is not a server's URL" in bench(url, status=2).stderr


def test_starting_heddle_imports_none_of_the_harness():
    code = "import sys, heddle.perf.cli.command; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-P", "-c", code], text=True).split()
    heavy = [name for name in modules if name.startswith(("heddle.perf.", "numba", "llvm"))]
    assert heavy == ["heddle.perf.cli", "heddle.perf.cli.command"]


@pytest.mark.parametrize(
    ("word", "subcommand"), [("celing", "ceiling"), ("Compare", "compare"), ("reports", "report"), ("rnu", "run")]
)
def test_a_misspelled_subcommand_gets_a_suggestion(bench, word, subcommand):
    error = bench(word, status=2).stderr
    assert f"Did you mean {subcommand!r}?" in error
    assert f"write http://{word}" in error


@pytest.mark.parametrize("address", ["localhost", "ollama", "report:8000", "runner.local", "http://celing"])
def test_any_other_first_word_is_a_url(bench, address):
    """The options conflict, so `run` refuses them before it connects."""
    assert "not both" in bench(address, "--rate=1", "--clients=2", status=2).stderr
