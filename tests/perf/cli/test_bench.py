"""`heddle bench` against a real server, whose own log of requests has the expected counts."""

import json

import pytest

from heddle.perf.loadgen.dialects import DIALECTS
from support import eventually

SMALL = "--clients=2", "--requests=2", "--prompt-tokens=30", "--new-tokens=9"


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    return tmp_path_factory.mktemp("log") / "requests"


@pytest.fixture(scope="module")
def server(heddle_server, log):
    return heddle_server("--request-log", log)


def logged(log, route, tokens, count):
    """Waits for `count` records of this route whose answers have this many tokens."""

    def records():
        every = [json.loads(line) for line in log.read_text().split("\n")[:-1]]
        found = [record for record in every if (record["route"], record["completion_tokens"]) == (route, tokens)]
        return found if len(found) == count else None

    return eventually(records)


@pytest.mark.parametrize("mode", ["--stream", "--no-stream"])
def test_the_four_default_workloads_run_at_their_stated_sizes(bench, server, mode):
    solo, chat, prefill, agent = results = bench.json(f"{server.url}/v1/", mode, "--seed", "1")
    assert [(r["workload"], r["clients"], r["requests"]) for r in results] == [
        ("solo", 1, 3),
        ("chat", 16, 48),
        ("prefill", 1, 4),
        ("agent", 16, 64),
    ]
    assert solo["new_tokens"] == 128 * solo["requests"]
    assert solo["tokens_per_second"] == solo["new_tokens"] / solo["seconds"]
    assert prefill["tokens_per_second"] == prefill["prompt_tokens"] / prefill["seconds"]
    assert prefill["prompt_tokens"] / prefill["requests"] == pytest.approx(1000, rel=0.1)
    assert agent["prompt_tokens"] / agent["requests"] == pytest.approx(1032, rel=0.1)
    assert bool(chat["first_token"]) == bool(chat["gap"]) == bool(chat["per_token"]) == (mode == "--stream")


@pytest.mark.parametrize("dialect", ["completions", "chat", "responses", "anthropic"])
def test_a_seed_that_the_server_has_cached_is_marked(bench, server, dialect):
    flags = (
        "-w",
        "prefill",
        "--requests=1",
        "--prompt-tokens=300",
        "--dialect",
        dialect,
        "--seed",
        len(dialect) + ord(dialect[0]),
    )
    assert [bench.json(server.url, *flags)[0]["status"] for _ in range(2)] == ["ok", "cached"]


def test_the_table_names_the_model_and_the_workload(bench, server):
    result = bench(server.url.removeprefix("http://"), "-w", "chat", "--clients", "2")
    lines = result.stdout.splitlines()
    assert lines[0].startswith("toy, streamed")
    assert lines[-1].split()[:4] == ["chat", "6", "2", "clients"]
    assert not result.stderr


@pytest.mark.parametrize(
    ("name", "stream"),
    [(name, stream) for name, dialect in DIALECTS.items() for stream in {False, dialect.streams}],
)
def test_each_dialect_holds_a_chat_and_counts_what_the_server_logs(bench, server, log, name, stream):
    tokens = 9 + stream  # tells the two modes' records apart
    letters = {"logit_bias": {"64": 100}}  # a byte that is a whole character, so that the text tokenizes as it was made
    extra = {"options": letters} if "ollama" in name else letters
    flags = "--dialect", name, "--stream" if stream else "--no-stream", "--extra", extra
    [result] = bench.json(server.url, *SMALL, *flags, "--new-tokens", tokens, "--turns=2")
    records = logged(log, f"POST {DIALECTS[name].route}", tokens, count=4)
    assert (result["requests"], result["new_tokens"]) == (4, 4 * tokens)
    assert result["prompt_tokens"] == sum(record["prompt_tokens"] for record in records)
    assert bool(result["first_token"]) == stream


def test_a_route_in_the_url_picks_its_dialect(bench, server):
    assert "streamed, anthropic" in bench(f"{server.url}/v1/messages", *SMALL[:-1], "--new-tokens=3").stdout


def test_extra_fields_reach_the_server_and_every_choice_counts(bench, server):
    extra = {"n": 3, "logprobs": 5, "presence_penalty": 1}
    assert bench.json(server.url, *SMALL, "--extra", extra)[0]["new_tokens"] == 2 * 3 * 9


def test_a_file_with_messages_goes_to_chat_and_a_system_message_to_each_chat_dialect(bench, server, tmp_path):
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hello"}]
    file = tmp_path / "chats.jsonl"
    file.write_text(json.dumps({"messages": messages, "max_tokens": 4}))
    expected = len("@system\nBe brief.@\n@user\nHello@\n@assistant\n")  # ChatML, with a token for each byte
    for flags in [(), *(("--dialect", name) for name, dialect in DIALECTS.items() if dialect.is_chat)]:
        assert bench.json(server.url, "--prompts", file, *flags)[0]["prompt_tokens"] == expected


def test_a_server_that_refuses_images_is_a_clear_error_before_any_load(bench, server):
    result = bench(server.url, "-w", "solo", "-w", "images", "--json", status=1)
    assert "it answers text, but not a request with an image" in result.stderr
    assert "answered 400" in result.stderr
    assert not result.stdout


def test_a_model_that_is_not_served_is_a_clear_error(bench, server):
    assert "answered 404" in bench(server.url, "--model", "absent", status=1).stderr
