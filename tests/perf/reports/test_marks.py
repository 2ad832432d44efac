"""A figure that cannot be taken at its word is marked wherever it shows."""

import json
from xml.etree import ElementTree

import pytest

from heddle.perf.loadgen.client import Failure, Server, Timing
from heddle.perf.loadgen.load import Outcome
from heddle.perf.loadgen.workloads import WORKLOADS
from heddle.perf.reports.results import Limits, read_run, sum_up
from heddle.perf.reports.tables import cells

SVG = "{http://www.w3.org/2000/svg}"
SMALL = "--clients=1", "--requests=2", "--new-tokens=3"
NO_USAGE = "--extra", {"mock": {"usage": {}}}


@pytest.fixture
def file(tmp_path):
    return tmp_path / "run.json"


def drawn(bench, file, plot):
    """The texts of a plot, its number of dots, and the report."""
    bench("report", file, "--plots", file.parent)
    [path] = file.parent.glob(f"*{plot}.svg")
    svg = ElementTree.parse(path)
    texts = [text.text for text in svg.iter(f"{SVG}text")]
    return texts, len(svg.findall(f".//{SVG}circle")), file.with_suffix(".html").read_text()


def summed(timings, limits, failures=()):
    return sum_up(Outcome(timings, list(failures), seconds=1), Server("a", ""), WORKLOADS["chat"], limits, 1)


def test_a_load_in_which_most_requests_failed_is_no_ordinary_point(bench, mock, prompts, file):
    flags = "--prompts", prompts("Fine", "Fine", *["REFUSE"] * 30), "--clients=4", "--new-tokens=3"
    table = bench(mock.url, *flags, "-o", file, status=1).stdout
    texts, dots, page = drawn(bench, file, "whole-request")
    assert json.loads(file.read_text())["results"][0]["status"] == "failed"
    assert all("failed (" in each and "30 of 32 (HTTP 429: 30)" in each for each in (table, page))
    assert dots == 0 and {"4 (failed)", f"4 clients: 30 of 32 failed ({mock.url})"} <= set(texts)


@pytest.mark.parametrize(("counts", "shown"), [([None, 64], "32%"), ([None, None], "-")])
def test_hits_of_the_prefix_cache_are_shown_although_misses_have_no_count(counts, shown):
    timings = [Timing(0, [], 1, "", [""], prompt_tokens=100, new_tokens=1, cached_tokens=count) for count in counts]
    assert cells(summed(timings, Limits()))["cached"] == shown


def test_a_load_in_which_every_request_failed_has_no_speed(bench, mock, prompts):
    [result] = bench.json(mock.url, "--prompts", prompts("REFUSE"), status=1)
    assert (result["status"], result["tokens_per_second"]) == ("failed", None)


@pytest.mark.parametrize("last_word", ["CUT", "ABORT"])
def test_an_unfinished_answer_has_failed_although_its_usage_came(bench, mock, prompts, last_word):
    flags = "--prompts", prompts("Fine", last_word), "--extra", {"mock": {"running_usage": True}}
    [result] = bench.json(mock.url, *flags, status=1)
    assert (result["requests"], len(result["errors"])) == (1, 1)


@pytest.mark.parametrize("mode", ["--stream", "--no-stream"])
@pytest.mark.parametrize("count", ["absent", None, 0, -1])
def test_tokens_without_a_usage_are_counted_by_the_tokenizer_or_unknown(bench, mock, mode, count):
    usage = {} if count == "absent" else {"prompt_tokens": count, "completion_tokens": count}
    flags = *SMALL, mode, "--prompt-tokens=5", "--max-latency=1e6", "--extra", {"mock": {"usage": usage}}
    [counted] = bench.json(f"{mock.url}/counting", *flags)
    assert (counted["status"], counted["prompt_tokens"], counted["new_tokens"]) == ("ok", 10, 6)
    [result] = bench.json(mock.url, *flags, status=3)
    assert (result["status"], result["requests"], result["goodput"]["tokens_per_second"]) == ("unknown", 2, None)
    assert [result[name] for name in ("tokens_per_second", "new_tokens", "prompt_tokens", "per_token")] == [None] * 4


def test_a_server_without_usage_is_not_plotted_at_zero_beside_another(bench, mock, file):
    servers = f"a={mock.url}", f"b={mock.url}", *NO_USAGE
    table = bench("compare", *SMALL, "--rounds=2", *servers, "-o", file, status=3).stdout
    texts, dots, page = drawn(bench, file, "whole-request")
    assert dots == 2 and {"requests/s", "1 client: tokens unknown (b)"} <= set(texts)
    assert "2 of 2 unknown" in table and "2 of 2 unknown" in page


def test_a_server_that_failed_stays_in_the_standings(bench, mock, file):
    servers = f"a={mock.url}", f"b={mock.url}", "--extra", {"mock": {"refuse_at": 3}}
    *_, a, b = bench.json("compare", *SMALL, *servers, "-o", file, status=1)
    assert (a["rounds"], a["left_out"]) == (3, {})
    assert (b["tokens_per_second"], b["ratio"], b["left_out"]) == (None, None, {"failed": 3})
    assert "rounds left out: 3 of 3 failed" in drawn(bench, file, "race")[0]


def test_loads_that_would_have_one_name_are_named_apart(bench, mock, file):
    table = bench(mock.url, "--clients=2,8,16", "--requests=2", "--new-tokens=3", "-o", file).stdout
    texts, dots, _ = drawn(bench, file, "whole-request")
    assert all(name in table for name in (" 2 clients", "2 of 8 clients", "2 of 16 clients"))
    assert dots == 3 and {"2 of 8", "2 of 16"} <= set(texts)
    assert "1 client #2" in bench(mock.url, "-w", "solo", "-w", "solo", "--new-tokens=3").stdout


def test_prompts_that_hit_the_prefix_cache_are_marked(bench, mock):
    result = bench(mock.url, "-w", "prefill", "--extra", {"mock": {"cached": True}})
    assert "cached (" in result.stdout and "99%" in result.stdout and "--seed" in result.stderr


def test_an_answer_that_came_all_at_once_has_no_time_per_token_to_meet_a_limit_with():
    result = summed([Timing(0, [5, 5, 5], 5.001, "", [""], 7, 3)], Limits(per_token=50))
    assert (result.per_token, cells(result)["goodput"]) == (None, "unknown")


def test_an_answer_without_text_does_not_meet_a_limit_for_free():
    assert summed([Timing(0, [], 5, "", [""], 7, 3)], Limits(first_token=50)).goodput.share == 0


def test_a_share_of_goodput_is_not_rounded_up_to_all():
    result = summed([Timing(0, [], 1, "", [""], 7, 1)] * 999, Limits(latency=2000), [Failure("timeout", "Late")])
    assert cells(result)["goodput"] == "999.0 (99%)"


def test_a_file_without_statuses_opens_whole_and_gets_its_marks(bench, mock, file):
    bench(mock.url, "--clients=2,3,4", "--requests=2", "--new-tokens=3", "-o", file)
    run = json.loads(file.read_text())
    for result in run["results"]:
        for name in ("status", "cached_tokens", "idle_clients", "repeat"):
            del result[name]
    run["results"][1] |= {"errors": ["Late"], "failures": {"timeout": 1}}
    run["results"][2] |= {"prompt_tokens": 0, "new_tokens": 0, "tokens_per_second": 0.0}
    file.write_text(json.dumps(run))
    results = read_run(file).results
    assert [(each.load, each.status) for each in results] == [
        ("2 clients", "ok"),
        ("2 clients #2", "failed"),
        ("2 clients #3", "unknown"),
    ]
    assert [each.tokens_per_second for each in results[:2]] == [
        each["tokens_per_second"] for each in run["results"][:2]
    ]
