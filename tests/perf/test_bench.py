import json
import socket

import pytest
from click.testing import CliRunner

from heddle.perf.command import bench
from heddle.perf.load import Percentiles, percentiles
from heddle.perf.workloads import WORKLOADS, Prose


@pytest.fixture(scope="module")
def server(heddle_server):
    return heddle_server()


def run(*arguments):
    return CliRunner().invoke(bench, arguments)


@pytest.mark.parametrize("mode", ["--stream", "--no-stream"])
def test_all_four_workloads_run_at_their_stated_sizes(server, mode):
    result = run(f"{server.url}/v1/", mode, "--json", "--seed", "1")
    assert result.exit_code == 0, result.output
    solo, chat, prefill, agent = results = [json.loads(line) for line in result.output.splitlines()]
    assert [(r["workload"], r["clients"]) for r in results] == [
        ("solo", 1),
        ("chat", 16),
        ("prefill", 1),
        ("agent", 16),
    ]
    assert solo["new_tokens"] == 128 * solo["requests"]
    assert solo["tokens_per_second"] == solo["new_tokens"] / solo["seconds"]
    assert prefill["tokens_per_second"] == prefill["prompt_tokens"] / prefill["seconds"]
    assert prefill["prompt_tokens"] / prefill["requests"] == pytest.approx(1000, rel=0.15)
    assert agent["prompt_tokens"] / agent["requests"] == pytest.approx(1032, rel=0.15)
    assert bool(chat["first_token"]) == bool(chat["gap"]) == (mode == "--stream")


def test_the_table_names_the_model_and_the_workload(server):
    lines = run(server.url.removeprefix("http://"), "-w", "chat", "--clients", "2").output.splitlines()
    assert lines[0].startswith("toy, streamed")
    assert lines[-1].split()[:2] == ["chat", "6"]


def test_a_dead_server_or_a_refusal_is_a_clear_error(server):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        dead = run(f"127.0.0.1:{unused.getsockname()[1]}")
    refused = run(server.url, "--model", "absent")
    assert dead.exit_code == refused.exit_code == 1
    assert "Cannot connect" in dead.output
    assert "answered 404" in refused.output


def test_a_seed_changes_the_text_but_not_the_sizes():
    (shared, first), (_, second) = (Prose(seed).requests(WORKLOADS["agent"]) for seed in (1, 2))
    assert all(request.prompt.startswith(shared) for request in first)
    assert [request.max_tokens for request in first] == [request.max_tokens for request in second]
    assert not {request.prompt[:200] for request in first} & {request.prompt[:200] for request in second}


def test_percentiles_are_by_nearest_rank():
    assert percentiles([number / 1000 for number in range(200, 0, -1)]) == Percentiles(100, 180, 198)
