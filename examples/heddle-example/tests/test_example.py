"""Install the package, then run pytest. The `heddle_server` fixture comes with Heddle, and downloads nothing."""

import base64
import json
import sqlite3
import urllib.error
import urllib.request

import pytest


def ask(server, login=None, **fields):
    headers = {"Authorization": "Basic " + base64.b64encode(login.encode()).decode()} if login else {}
    body = json.dumps({"question": "Why?", "seed": 1} | fields).encode()
    with urllib.request.urlopen(urllib.request.Request(f"{server.url}/ask", body, headers)) as response:
        return response.read().decode()


def test_a_streamed_answer_equals_the_whole_one(heddle_server):
    server = heddle_server()
    events = [json.loads(line.removeprefix("data: ")) for line in ask(server, stream=True).split("\n\n")[:-1]]
    assert "".join(event["answer"] for event in events) == json.loads(ask(server))["answer"] != ""


def test_a_login_is_needed_and_its_tokens_are_counted(heddle_server, tmp_path):
    server = heddle_server("--basic-login", "team:secret", "--usage-db", tmp_path / "db", "--chat-template", "alpaca")
    with pytest.raises(urllib.error.HTTPError, match="401"):
        ask(server, "team:wrong")
    ask(server, "team:secret", max_tokens=5, ignore_eos=True)
    server.stop()
    prompt = "### Instruction:\nWhy?\n\n### Response:\n"  # the toy model has a token for each byte
    rows = sqlite3.connect(tmp_path / "db").execute("select * from usage").fetchall()
    assert rows == [("", "ask", 0, 0), ("team", "ask", len(prompt), 5)]
