"""The request log, and the files of `logging_session`."""

import json
import os

import pytest

from heddle.plugins.legacy.learn_langchain.sessions import SessionLog
from support import eventually, fetch, refusal, send

KEY = {"x-api-key": "k"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("logs")
    (folder / "keys").write_text('"../team" = "k"')
    return folder


@pytest.fixture(scope="module")
def server(heddle_server, folder):
    flags = ["--api-key-file", "keys", "--request-log", "requests.jsonl", "--prompt-log-dir", "prompts"]
    return heddle_server(*flags, "--max-running", "1", cwd=folder)


def line_of(folder, response):
    def find():
        lines = map(json.loads, (folder / "requests.jsonl").read_text().split("\n")[:-1])
        return next((line for line in lines if line["id"] == response.headers["X-Request-Id"]), None)

    return eventually(find)


def test_a_request_has_one_line_with_its_figures_and_no_text(server, folder):
    with send(f"{server.url}/v1/completions", {"prompt": "private", "ignore_eos": True}, KEY) as response:
        reply = json.load(response)
        line = line_of(folder, response)
    expected = dict(
        caller="../team", dialect="openai", model="toy", outcome="ok", prompt_tokens=7, completion_tokens=16
    )
    assert line.items() >= expected.items()
    assert reply["id"] == f"cmpl-{line['id']}"
    assert 0 <= line["queue_seconds"] <= line["first_token_seconds"] <= line["seconds"]
    assert "private" not in (folder / "requests.jsonl").read_text()
    assert (folder / "requests.jsonl").stat().st_mode & 0o077 == 0


@pytest.mark.parametrize(
    ("body", "headers", "outcome", "status"),
    [
        ({"prompt": "a"}, {}, "refused", 401),
        ({"prompt": ""}, KEY, "refused", 400),
        ({"prompt": "a", "stream": True, "min_tokens": 1, "stop_token_ids": [*range(258)]}, KEY, "failed", 500),
        ({"prompt": "a", "stream": True, "max_tokens": -1, "n": 128, "ignore_eos": True}, KEY, "cancelled", 499),
    ],
)
def test_refused_failed_and_cancelled_requests_have_a_line_too(server, folder, body, headers, outcome, status):
    with send(f"{server.url}/generate", body, headers) as response:
        response.readline()
    assert line_of(folder, response).items() >= dict(dialect="vllm-demo", outcome=outcome, status=status).items()


def test_text_is_logged_when_asked_for_and_stays_on_its_line(heddle_server):
    server = heddle_server("--request-log-text")
    prompt = 'a\n{"id":"forged"}\u2028\x1b[31m'
    _, body = fetch(f"{server.url}/v1/completions", {"prompt": prompt})
    server.stop()
    [line] = [json.loads(line) for line in server.log.splitlines() if line.startswith("{")]
    assert (line["prompts"], line["answers"]) == ([prompt], [body["choices"][0]["text"]])


def test_a_full_disk_costs_no_reply_and_is_reported(heddle_server):
    server = heddle_server("--request-log", "/dev/full")
    assert [fetch(f"{server.url}/v1/completions", {"prompt": "a"})[0] for _ in "abc"] == [200] * 3
    server.wait_for("request-log failed on a record .*No space left")
    assert server.stop() == 0
    assert "has lost 3 records" in server.log


def test_a_stuck_disk_stalls_no_reply_and_is_reported(heddle_server, tmp_path):
    pipe = tmp_path / "pipe"
    os.mkfifo(pipe)
    with open(pipe, "r+b", buffering=0):
        server = heddle_server("--request-log", pipe)
        assert {fetch(f"{server.url}/v1/models")[0] for _ in range(600)} == {200}
        server.wait_for("request-log is slow")
        assert server.stop() == 0


def test_a_log_that_cannot_be_opened_stops_the_start(heddle_server, tmp_path):
    assert "cannot be opened" in refusal(heddle_server("--request-log", tmp_path / "absent/log"))


@pytest.mark.parametrize(("name", "stored"), [("run 1", "run 1"), ("../../x\0", "%2E.%2F..%2Fx%00"), (7, "7")])
def test_a_session_is_kept_in_its_callers_folder(server, folder, name, stored):
    def ask(prompt):
        body = {"prompt": prompt, "temperature": 0, "max_new_tokens": 5, "logging_session": name}
        return fetch(f"{server.url}/prompt", body, KEY)[1]["response"]

    answers = [ask("Examples\nNow begin for real!\nQuestion: é"), ask("whole")]
    expected = {"input_0": "Question: é", "output_0": answers[0], "input_1": "whole", "output_1": answers[1]}
    session = folder / "prompts/%2E.%2Fteam" / f"session_{stored}"
    assert eventually(lambda: {file.name: file.read_bytes().decode() for file in session.glob("*")} == expected)


def test_a_restart_overwrites_no_session_file(tmp_path):
    for text in ("first", "second"):
        SessionLog(tmp_path).write("", "a", text, text)
    assert [(tmp_path / f"session_a/input_{number}").read_text() for number in (0, 1)] == ["first", "second"]
