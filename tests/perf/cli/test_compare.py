"""`heddle bench compare`: its rounds, its ratios, and the pausing of idle servers."""

import os
import signal
import statistics
import subprocess

import psutil
import pytest

from support import eventually

SMALL = "--clients=1", "--requests=2", "--new-tokens=3"


@pytest.fixture
def process_tree():
    """The ids of a process and its child, to stand for a server and its worker."""
    script = "sleep 600 & echo $!; wait"
    with subprocess.Popen(["sh", "-c", script], stdout=subprocess.PIPE, start_new_session=True) as parent:
        yield [parent.pid, int(parent.stdout.readline())]
        os.killpg(parent.pid, signal.SIGKILL)


def stopped(pids):
    return [psutil.Process(pid).status() == psutil.STATUS_STOPPED for pid in pids]


def test_servers_alternate_on_the_same_prompts_which_are_new_in_each_round(bench, mocks):
    one, two = mocks
    servers = "--model=common", f"a={one.url}", f"b={two.url}", "--model", "own", "--no-stream"
    *results, a, b = bench.json("compare", *servers, *SMALL)
    assert [f"{r['server']}{r['round']}" for r in results] == ["a1", "b1", "b2", "a2", "a3", "b3"]
    first, second = one.seen(), two.seen()
    assert [body["prompt"] for body in first] == [body["prompt"] for body in second]
    assert len({body["prompt"][:50] for body in first}) == 6
    assert {(body["model"], body["stream"]) for body in first} == {("common", True)}
    assert {(body["model"], body["stream"]) for body in second} == {("own", False)}
    ours, theirs = ([r["tokens_per_second"] for r in results if r["server"] == name] for name in "ab")
    assert (a["tokens_per_second"], b["tokens_per_second"]) == (statistics.median(ours), statistics.median(theirs))
    assert b["ratio"] == statistics.median(x / y for x, y in zip(ours, theirs, strict=True))


def test_only_the_idle_servers_tree_is_paused(bench, mocks, process_tree):
    """Each mock answers only once the processes are in the states that it is given."""
    one, two = mocks
    first = (
        f"a={one.url}",
        "--pid",
        one.process.pid,
        "--extra",
        {"mock": {"until": dict.fromkeys(process_tree, "stopped")}},
    )
    states = dict.fromkeys(process_tree, "sleeping") | {one.process.pid: "stopped"}
    second = f"b={two.url}", "--pid", process_tree[0], "--extra", {"mock": {"until": states}}
    assert "a over it" in bench("compare", *SMALL, "--timeout=20", *first, *second).stdout
    assert not any(stopped([one.process.pid, *process_tree]))


def test_paused_servers_are_resumed_when_another_dies(bench, disposable_mock, mock, process_tree):
    servers = f"a={disposable_mock.url}", "--extra", {"mock": {"die_at": 3}}, f"b={mock.url}", "--pid", process_tree[0]
    assert "Cannot measure a" in bench("compare", *SMALL, *servers, status=1).stderr
    assert not any(stopped(process_tree))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_paused_servers_are_resumed_on_a_signal(bench, mocks, process_tree, number):
    servers = f"a={mocks[0].url}", "--extra", {"mock": {"hang_at": 3}}, f"b={mocks[1].url}", "--pid", process_tree[0]
    with bench.start("compare", *SMALL, *servers, stderr=subprocess.PIPE) as process:
        eventually(lambda: all(stopped(process_tree)))
        process.send_signal(number)
        assert process.stderr.read().strip() == b"Aborted!"
    assert not any(stopped(process_tree))


def test_a_race_that_cannot_work_is_refused(bench, mock):
    def complaint(*words):
        return bench("compare", f"a={mock.url}", *words, status=2).stderr

    assert "two servers or more" in complaint()
    assert "is not NAME=URL" in complaint(mock.url)
    assert "a name of its own" in complaint(f"a={mock.url}")
    assert "No such option" in complaint(f"b={mock.url}", "--modle=m")
    assert "would pause itself" in complaint(f"b={mock.url}", "--pid", os.getpid())
    assert "cannot be paused" in complaint(f"b={mock.url}", "--pid", 2**30)


@pytest.mark.full
def test_heddle_serves_on_with_the_same_workers_after_a_minutes_pause(bench, heddle_server, mock):
    server = heddle_server()
    servers = f"heddle={server.url}", "--pid", server.process.pid, f"slow={mock.url}", "--extra", {"mock": {"gap": 1}}
    workers = psutil.Process(server.process.pid).children()
    results = bench.json("compare", "-w", "solo", "--requests=1", "--new-tokens=31", "--rounds=2", *servers)
    assert [result["server"] for result in results[:4]] == ["heddle", "slow", "slow", "heddle"]
    assert psutil.Process(server.process.pid).children() == workers
    assert "Restarting" not in server.log
