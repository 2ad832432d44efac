"""The statistics, from timings that the tests make up, and the report."""

import json
from xml.etree import ElementTree

import pytest
from msgspec.structs import replace

from heddle.perf.loadgen.client import Failure, Server, Timing
from heddle.perf.loadgen.load import Outcome
from heddle.perf.loadgen.workloads import WORKLOADS
from heddle.perf.reports.results import Goodput, Limits, Percentiles, Run, ServerInfo, percentiles, sum_up
from heddle.perf.reports.standings import standings

SVG = "{http://www.w3.org/2000/svg}"
TIMINGS = [
    Timing(10, [10.5, 11, 11.5], 11.5, "", [""], 7, 5),  # the first token after 500 ms, and then one in 250 ms
    Timing(10, [12, 12.25], 12.25, "", [""], 7, 3),  # 2,000 and 125
    Timing(10, [11, 15], 15, "", ["", ""], 7, 10),  # 1,000 and 1,000, for each of two choices
]


def summed(limits):
    outcome = Outcome(TIMINGS, [Failure("timeout", "Late")], seconds=2)
    return sum_up(outcome, Server("a", ""), WORKLOADS["chat"], limits, 1)


def test_percentiles_are_by_nearest_rank():
    assert percentiles([number / 1000 for number in range(200, 0, -1)]) == Percentiles(100, 180, 198)


def test_a_token_takes_its_time_however_the_chunks_are_cut():
    result = summed(Limits())
    assert (result.first_token.p50, result.per_token.p50, result.gap.p50, result.latency.p50) == (1000, 250, 500, 2250)
    assert (result.tokens_per_second, result.requests_per_second, result.goodput) == (9, 1.5, None)


@pytest.mark.parametrize(
    ("limits", "expected"),
    [
        (Limits(first_token=1000), Goodput(0.5, 1, 7.5)),
        (Limits(per_token=250), Goodput(0.5, 1, 4)),
        (Limits(latency=2000), Goodput(0.25, 0.5, 2.5)),
        (Limits(first_token=1000, per_token=200), Goodput(0, 0, 0)),
    ],
)
def test_goodput_counts_the_requests_that_meet_every_limit(limits, expected):
    assert summed(limits).goodput == expected


def test_a_ratio_is_the_median_of_the_rounds_in_which_nothing_failed():
    speeds = {"a": [100, 300, 200, 900], "b": [25, 100, 200, 1]}
    base = summed(Limits())
    results = [
        replace(base, server=name, round=index, tokens_per_second=speed, status="failed" if speed == 1 else "ok")
        for name, own in speeds.items()
        for index, speed in enumerate(own)
    ]
    servers = [ServerInfo(name, "", None, "chat", True, {}) for name in speeds]
    a, b = standings(Run(began="", machine="", seed=0, limits=Limits(), servers=servers, results=results))
    assert (a.tokens_per_second, a.ratio) == (250, None)
    assert (b.tokens_per_second, b.ratio, b.ratios) == (100, 3, [4, 3, 1])


def test_a_report_keeps_text_as_text_and_can_be_made_again_with_its_plots(bench, mocks, prompts, tmp_path):
    servers = f"<b>&one={mocks[0].url}", "--model=</svg><img src=x>", f"two={mocks[1].url}"
    files = "--output", tmp_path / "run.json", "--report", tmp_path / "first.html"
    flags = "--prompts", prompts("Fine", "REFUSE"), "--clients=1,2", "--new-tokens=3", "--rounds=1"
    bench("compare", *servers, *flags, *files, status=1)
    bench("report", tmp_path / "run.json", "--plots", tmp_path / "plots")
    page = (tmp_path / "run.html").read_text()
    assert page == (tmp_path / "first.html").read_text()
    assert not any(markup in page for markup in ("<b>", "<img", "<script"))
    assert all(text in page for text in ("&lt;b&gt;&amp;one", "&lt;img src=x&gt;", "&lt;script&gt;", "HTTP 429: 1"))
    assert len(list((tmp_path / "plots").iterdir())) == page.count("<svg")
    plot = ElementTree.parse(tmp_path / "plots/prompts-jsonl-3-out-first-token.svg")
    assert len(plot.findall(f".//{SVG}path/{SVG}title")) == 4
    assert "● <b>&one" in [text.text for text in plot.iter(f"{SVG}text")]


def test_a_plot_puts_more_throughput_to_the_right_and_more_latency_higher(bench, mock, tmp_path):
    file = tmp_path / "run.json"
    bench(mock.url, "--clients=1,2", "--new-tokens=3", "--output", file)
    run = json.loads(file.read_text())
    for result, scale in zip(run["results"], (1, 3), strict=True):
        result |= {"tokens_per_second": 100 * scale, "latency": dict.fromkeys(["p50", "p90", "p99"], 10 * scale)}
    file.write_text(json.dumps(run))
    bench("report", file, "--plots", tmp_path)
    plot = ElementTree.parse(tmp_path / "chat-3-out-whole-request.svg")
    labels = {text.text: text for text in plot.iter(f"{SVG}text")}
    for dot, (speed, time) in zip(plot.iter(f"{SVG}circle"), [("100", "10"), ("300", "30")], strict=True):
        assert dot.get("cx") == labels[speed].get("x")
        assert float(dot.get("cy")) == pytest.approx(float(labels[time].get("y")), abs=5)


@pytest.mark.parametrize(
    ("text", "complaint"),
    [('{"format": 2}', "has format 2"), ('{"format": 1}', "is not a file"), ("", "is not a file")],
)
def test_a_file_of_another_format_is_refused(bench, tmp_path, text, complaint):
    file = tmp_path / "run.json"
    file.write_text(text)
    assert complaint in bench("report", file, status=1).stderr
