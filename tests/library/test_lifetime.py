"""An engine's start and end, and its processes."""

import gc
import shutil
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

from heddle import Engine, HeddleError
from support import eventually, is_gone

pytestmark = pytest.mark.slow

SAME = {"seed": 1, "max_tokens": 8, "ignore_eos": True}

# It has no `__main__` guard and never closes its engine, whose last call comes after the main thread has ended.
SCRIPT = """
import os, sys, threading
import psutil
from heddle import Engine, HeddleError

engine = Engine(sys.argv[1], ranks=2, allow_request_templates=True)
if not os.fork():
    try:
        engine.generate("a")
    except HeddleError as error:
        print(error, flush=True)
    sys.exit()
os.wait()

def last():
    threading.main_thread().join()
    print(engine.generate("a", guided_choice=["yes"])[0].text)
    print(*(child.pid for child in psutil.Process().children(recursive=True)), flush=True)
    sys.stdin.read()

threading.Thread(target=last).start()
"""


def children():
    return set(psutil.Process().children(recursive=True))


@pytest.mark.parametrize("ending", ["exit", "kill"])
def test_a_script_needs_no_guard_and_no_child_outlives_it(heddle_toy, tmp_path, ending):
    (tmp_path / "script.py").write_text(SCRIPT)
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen([sys.executable, tmp_path / "script.py", heddle_toy], text=True, **pipes) as script:
        assert "forked" in script.stdout.readline()
        assert script.stdout.readline() == "yes\n"
        processes = [psutil.Process(int(pid)) for pid in script.stdout.readline().split()]
        assert len(processes) == 4  # two ranks and two sandboxes
        if ending == "kill":
            script.kill()
            assert eventually(lambda: all(map(is_gone, processes)))
        else:
            assert (script.communicate(), script.returncode) == (("", ""), 0)
            assert not any(process.is_running() for process in processes)


def test_closing_ends_the_calls_under_way_and_every_process_and_thread(endless_toy):
    before = children()
    threads = set(threading.enumerate())
    with ThreadPoolExecutor() as pool, Engine(endless_toy) as engine:
        engine.generate("a", guided_choice=["yes"])
        stream = engine.generate("a", stream=True, max_tokens=-1, ignore_eos=True)
        next(stream)
        calls = [pool.submit(engine.generate, "a", max_tokens=-1, ignore_eos=True), pool.submit(list, stream)]
        assert len(children() - before) == 2
    assert children() <= before
    assert [str(call.exception()) for call in calls] == ["The engine is closed."] * 2
    assert eventually(lambda: not [each for each in set(threading.enumerate()) - threads if "tqdm" not in each.name])
    with pytest.raises(HeddleError, match="closed"):
        engine.generate("a")


def test_an_engine_outlives_the_thread_that_made_it_a_crash_and_a_change_of_directory(heddle_toy, monkeypatch):
    before = children()
    monkeypatch.chdir(heddle_toy.parent)
    with ThreadPoolExecutor() as pool:
        engine = pool.submit(Engine, heddle_toy.name).result()
    monkeypatch.chdir("/")
    [worker] = children() - before
    expected = engine.generate("a", **SAME)
    assert children() - before == {worker}
    worker.kill()
    assert engine.generate("a", **SAME) == expected
    del engine
    gc.collect()
    assert eventually(lambda: children() <= before)


def test_a_plugin_gives_a_template_and_the_servers_variables_are_not_read(heddle_toy, tmp_path, monkeypatch):
    (tmp_path / "fixed.py").write_text(
        "from heddle.api.plugin import Template, hookimpl\n"
        "@hookimpl\n"
        "def templates(): return {'fixed': Template(lambda chat, _: [7] * (16 // len(chat.messages[0].content)))}\n"
    )
    monkeypatch.setenv("HEDDLE_MAX_CONTEXT", "2")
    with Engine(heddle_toy, plugin=tmp_path / "fixed.py", chat_template="fixed", max_tokens=np.int64(3)) as engine:
        parts = [{"type": "text", "text": "ab"}, {"type": "text", "text": "c"}]
        [result] = engine.chat([{"role": "user", "content": parts}], ignore_eos=True)
        with pytest.raises(HeddleError, match="Prompt 0: Heddle failed with ZeroDivisionError"):
            engine.chat([[{"role": "user", "content": ""}]])
    assert (result.usage.prompt_tokens, result.usage.completion_tokens) == (16 // len("ab\nc"), 3)


@pytest.mark.parametrize(
    ("settings", "told"),
    [
        ({"rank": 2}, r"no setting rank \(did you mean ranks\?\)"),
        ({"port": 80}, "setting of `heddle serve`"),
        ({"ranks": 0}, "ranks has a bad value 0"),
        ({"max_context": 10**6}, "the model's own limit is 2048"),
        ({"cache_memory": "1K"}, "raise --cache-memory"),
    ],
)
def test_a_start_that_fails_says_why_and_leaves_no_process(heddle_toy, settings, told):
    before = children()
    with pytest.raises(HeddleError, match=told):
        Engine(heddle_toy, **settings)
    assert children() <= before


def test_ctrl_c_stops_a_download_and_leaves_no_process(heddle_toy, tmp_path, monkeypatch):
    def download(source):
        signal.raise_signal(signal.SIGINT)
        threading.Event().wait()

    before = children()
    monkeypatch.setattr("heddle.core.weights.hub.ModelSource.fetch_weights", download)
    with pytest.raises(KeyboardInterrupt):
        Engine(shutil.copytree(heddle_toy, tmp_path / "unread"))
    assert children() <= before


def test_importing_the_engine_does_not_wait_for_torch():
    code = "import sys; from heddle import Engine; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-P", "-c", code], text=True) == "False\n"
