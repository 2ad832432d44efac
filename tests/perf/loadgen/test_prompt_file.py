"""A user's own prompts, from `--prompts`."""

import pytest

from heddle.perf.loadgen.prompt_file import PromptFile
from heddle.perf.loadgen.workloads import WORKLOADS, Message

LINES = '{"prompt": "Café\u2028au lait", "id": 7}\n\n  {"prompt": "Two", "max_tokens": 5, "messages": null}\n \n'


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-8", "\r")]
)
def test_a_file_is_read_however_it_was_saved(bench, mock, tmp_path, encoding, newline):
    file = tmp_path / "own.jsonl"
    file.write_text(LINES, encoding, newline=newline)
    assert bench.json(mock.url, "--prompts", file, "--new-tokens=3")[0]["workload"] == "own.jsonl"
    assert [(body["prompt"], body["max_tokens"]) for body in mock.seen()] == [("Café\u2028au lait", 3), ("Two", 5)]


def test_messages_may_be_written_as_for_openai(tmp_path):
    parts = '[{"type": "text", "text": "One"}, {"type": "text", "text": "Two"}]'
    messages = f'[{{"role": "developer", "content": "Rules"}}, {{"role": "user", "content": {parts}}}]'
    file = tmp_path / "own.jsonl"
    file.write_text(f'{{"messages": {messages}, "max_completion_tokens": "12"}}')
    request = PromptFile(file, seed=0).requests(WORKLOADS["solo"], step=0)[1][0]
    assert (request.prompt, request.max_tokens) == ([Message("system", "Rules"), Message("user", "One\nTwo")], 12)


def test_prompts_that_come_again_start_differently(bench, mock, prompts):
    bench(mock.url, "--prompts", prompts("One", "Two"), "--requests=4", "--clients=1,2")
    sent = [body["prompt"] for body in mock.seen()]
    assert sent[:2] == ["One", "Two"] and len(set(sent)) == 8
    assert {prompt.split()[-1] for prompt in sent} == {"One", "Two"}


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b"{'prompt': 'Hi'}", "JSON is malformed"),
        (b'{"prompt": "Hi"', "truncated"),
        (b'"Hi"', "Expected `object`"),
        (b'{"text": "Hi"}', "needs either a `prompt` or `messages`"),
        (b'{"prompt": ""}', "not an empty one"),
        (b'{"prompt": "Hi", "max_tokens": 0}', "max_tokens"),
        (b'{"messages": [{"role": "robot", "content": "Hi"}]}', "messages[0].role"),
        (b'{"messages": [{"role": "assistant", "content": "Hi"}]}', "nothing to answer"),
        (b'{"prompt": "Caf\xe9"}', "Save the file as UTF-8"),
    ],
)
def test_a_bad_line_is_named_before_any_load(bench, mock, tmp_path, line, cause):
    file = tmp_path / "own.jsonl"
    file.write_bytes(b'{"prompt": "Fine"}\r\n\r\n' + line)
    error = bench(mock.url, "--prompts", file, status=1).stderr
    assert f"{file}, line 3: " in error and cause in error
    assert not mock.seen()


def test_an_empty_file_or_messages_for_a_dialect_without_them_are_refused(bench, mock, prompts):
    file = prompts()
    assert "has no prompts" in bench(mock.url, "--prompts", file, status=1).stderr
    file.write_text('{"prompt": "Hi"}\n{"messages": [{"role": "user", "content": "Hi"}]}')
    error = bench(mock.url, "--prompts", file, "--dialect=completions", status=2).stderr
    assert "line 2: completions takes no" in error
