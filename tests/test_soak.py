import json
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

SOAK = Path(__file__).parent.parent / "benchmarks/soak.py"


@pytest.mark.parametrize(("seconds", "rate"), [(4, 80), pytest.param(1200, 20, marks=pytest.mark.full)])
def test_a_thousand_unruly_connections_cause_no_failure_and_leak_no_page(seconds, rate):
    report = json.loads(subprocess.check_output([sys.executable, SOAK, str(seconds), str(rate)]))
    assert report["faults"] == {}
    assert [report[name] for name in ("tracebacks", "requests_left", "cache_left", "restarts")] == [0, 0, 0, 0]
    assert report["open_files"] > 1000
    assert {"ask /v1/messages 200", "ask /api/chat 200", "blunder 400", "leave"} <= report["seen"].keys()
