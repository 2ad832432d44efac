"""Lists, streams, threads and event loops, on a toy model."""

import asyncio
import io
import json
import pickle
import signal
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pydantic
import pytest
import torch
from PIL import Image
from seeing import file_of, noise

from heddle import HeddleError, progress
from support import eventually

SAME = {"seed": 1, "max_tokens": 8, "ignore_eos": True}
ENDLESS = {"max_tokens": -1, "ignore_eos": True}
PROMPTS = [f"Prompt {number}" for number in range(40)]  # five times the window of an engine with four slots
CHAT = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def expected(engine):
    return [engine.generate(prompt, **SAME)[0].token_ids for prompt in PROMPTS]


def ids(results):
    return [result.token_ids for result in results]


def becomes_idle(figures):
    return eventually(lambda: (figures().running, figures().waiting, figures().pages_in_use) == (0, 0, 0))


@pytest.mark.parametrize("kind", [list, tuple, iter, np.array])
def test_any_iterable_gets_a_result_for_each_prompt_in_order(engine, expected, kind):
    assert ids(engine.generate(kind(PROMPTS), **SAME)) == expected
    assert len({tuple(each) for each in expected}) > 1
    assert engine.generate(kind([])) == []


def test_token_ids_may_be_lists_arrays_or_tensors(engine):
    [one] = engine.generate([5, 6, 7], **SAME)
    for prompts in (np.array([5, 6, 7]), torch.tensor([[5, 6, 7]]), [np.array([5, 6, 7])], [*np.array([5, 6, 7])]):
        assert engine.generate(prompts, **SAME | {"seed": np.int64(1)}) == [one]
    assert pickle.loads(pickle.dumps(one)) == one


def test_a_result_can_be_saved_as_json(engine):
    schema = pydantic.create_model("Named", name=(str, ...))
    [result] = engine.generate("a", n=2, logprobs=1, response_format=schema, max_tokens=2)
    saved = json.loads(json.dumps(result.to_dict()))
    assert (saved["text"], saved["usage"]["total_tokens"]) == (result.text, 1 + 2 * 2)
    assert saved["later_choices"][0]["logprobs"][0]["token_id"] == result.choices[1].token_ids[0]


def test_a_number_that_was_cut_off_is_not_parsed(engine):
    [result] = engine.generate("a", response_format={"type": "integer", "minimum": 10**6}, max_tokens=4)
    with pytest.raises(HeddleError, match="cut off"):
        _ = result.parsed


def test_an_error_in_the_callers_own_iterable_stays_what_it_is(engine):
    with pytest.raises(ZeroDivisionError):
        engine.generate(str(1 / number) for number in (1, 0))


def test_only_a_window_of_a_long_list_is_in_the_scheduler(engine, figures):
    with ThreadPoolExecutor() as pool:
        call = pool.submit(engine.generate, ["a"] * 300, max_tokens=20, ignore_eos=True)
        most = 0
        while not call.done():
            most = max(most, figures().running + figures().waiting)
    assert len(call.result()) == 300 and 0 < most <= 8


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("bad", "told"),
    [
        ("", "empty"),
        ([999], "token ids run"),
        (None, "got null"),
        (["1"], "got str"),
        (b"a", "got bytes"),
        ("\ud800", "surrogate"),
    ],
)
def test_a_bad_prompt_is_named_by_its_index_before_any_runs(engine, figures, bad, told, stream):
    before = figures().totals.prompt_tokens
    with pytest.raises(HeddleError, match=f"Prompt 40: Invalid prompt.*{told}") as caught:
        list(engine.generate([*PROMPTS, bad], stream=stream))
    assert pickle.loads(pickle.dumps(caught.value)).index == 40
    assert figures().totals.prompt_tokens == before


def test_a_bad_chat_is_named_by_its_index_even_if_it_is_the_first(engine):
    with pytest.raises(HeddleError, match=r"Prompt 0: Invalid messages\[0\].role"):
        engine.chat([[{"content": "a"}], CHAT])


@pytest.mark.parametrize(
    ("fields", "told"),
    [
        ({"temprature": 1}, r"no field temprature \(did you mean temperature\?\)"),
        ({"temperature": float("nan")}, "Invalid temperature: Out of range float"),
        ({"response_format": {"name": "a", "schema": {"const": 1}}}, "response_format.type: this field is required"),
        ({"response_format": dict}, "Invalid response_format: expected plain values"),
        ({"response_format": pydantic.create_model("NoSchema", call=(Callable, ...))}, "Invalid response_format"),
        ({"min_tokens": 5, "max_tokens": 2}, "^Invalid min_tokens"),
        ({"response_format": {"type": "no such type"}}, "^Invalid response_format"),
    ],
)
def test_a_bad_field_is_refused_and_no_prompt_is_blamed(engine, fields, told):
    with pytest.raises(HeddleError, match=told) as caught:
        engine.generate(PROMPTS, **fields)
    assert caught.value.index is None


def test_a_stream_adds_up_to_the_result_with_for_and_with_async_for(engine):
    async def read(stream):
        return [delta async for delta in stream]

    results = engine.chat([CHAT, CHAT + CHAT], n=2, **SAME)
    whole = [(choice.text, choice.token_ids) for result in results for choice in result.choices]
    for reader in (list, lambda stream: asyncio.run(read(stream))):
        stream = engine.chat([CHAT, CHAT + CHAT], n=2, stream=True, **SAME)
        deltas = reader(stream)
        by_choice = [[delta for delta in deltas if delta.index == index] for index in range(4)]
        found = [("".join(d.text for d in own), [t for d in own for t in d.token_ids]) for own in by_choice]
        assert found == whole and len(deltas) > 4
        assert stream.usage.completion_tokens == 4 * 8
    assert len(list(asyncio.run(engine.achat([CHAT, CHAT + CHAT], n=2, stream=True, **SAME)))) == len(deltas)


def test_a_stream_stops_when_its_loop_is_left_or_it_is_dropped(engine, figures):
    stream = engine.generate("a", stream=True, **ENDLESS)
    for _ in stream:
        assert eventually(lambda: figures().running)
        break
    assert becomes_idle(figures) and list(stream) == []
    assert next(engine.generate("a", stream=True, **ENDLESS)).token_ids
    assert becomes_idle(figures)


def test_a_stream_has_its_messages_as_they_were_and_does_not_go_on_after_a_timeout(engine, figures):
    async def time_out():
        async with await engine.agenerate("a", stream=True, **ENDLESS) as stream:
            with pytest.raises(TimeoutError):
                async with asyncio.timeout(0):
                    await anext(stream)
            with pytest.raises(HeddleError, match="interrupted"):
                await anext(stream)

    chat = [{"role": "user", "content": "Hi"}]
    with engine.chat(chat, stream=True, **SAME) as stream:
        chat[0]["content"] = "Something else"
        assert [token for delta in stream for token in delta.token_ids] == engine.chat(CHAT, **SAME)[0].token_ids
    asyncio.run(time_out())
    assert becomes_idle(figures)


def test_a_stream_that_is_not_read_is_paused(engine, figures):
    stream = engine.generate("a", stream=True, **ENDLESS)
    next(stream)
    assert eventually(lambda: figures().paused)
    stream.close()
    assert eventually(lambda: not figures().paused)


def test_threads_and_event_loops_share_one_engine(engine, expected):
    async def in_a_running_loop():
        blocking = engine.generate(PROMPTS[0], **SAME)  # as in a notebook
        return [blocking, *await asyncio.gather(*(engine.agenerate(prompt, **SAME) for prompt in PROMPTS[1:]))]

    with ThreadPoolExecutor(8) as pool:
        loops = [pool.submit(asyncio.run, in_a_running_loop()) for _ in range(2)]
        threaded = list(pool.map(lambda prompt: engine.generate(prompt, **SAME), PROMPTS))
    for calls in (threaded, *(loop.result() for loop in loops)):
        assert ids(result for [result] in calls) == expected


def test_more_calls_than_the_server_would_queue_wait_their_turn(engine):
    async def crowd():
        return await asyncio.gather(*(engine.achat(CHAT, n=128, max_tokens=1) for _ in range(33)))

    assert sum(len(result.choices) for [result] in asyncio.run(crowd())) == 33 * 128


def test_cancelling_a_coroutine_cancels_its_prompts(engine, figures):
    async def cancel():
        task = asyncio.create_task(engine.agenerate(PROMPTS, **ENDLESS))
        await asyncio.to_thread(eventually, lambda: figures().running)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task

    asyncio.run(cancel())
    assert becomes_idle(figures)


def test_ctrl_c_cancels_a_list_that_shows_its_progress_and_the_engine_works_on(engine, figures, expected, monkeypatch):
    class Terminal(list):
        write = list.append

        def isatty(self):
            return True

    def interrupt():
        eventually(lambda: figures().running and "tokens/s" in "".join(shown))
        signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr("sys.stderr", shown := Terminal())
    threading.Thread(target=interrupt).start()
    with pytest.raises(KeyboardInterrupt):
        engine.generate(PROMPTS, **ENDLESS)
    assert "0/40" in "".join(shown)
    assert becomes_idle(figures)
    shown.clear()
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    assert ids(asyncio.run(engine.agenerate(PROMPTS, progress=False, **SAME))) == expected
    assert shown == []


def test_an_image_that_cannot_be_read_is_named(engine, tmp_path):
    cut_off = Image.open(io.BytesIO(file_of(noise(12, 8))[:100]))
    for part, cause in [
        (tmp_path / "none.png", "there is no file at .*none.png"),
        ({"type": "image", "image": str(tmp_path)}, "there is no file at"),
        ({"type": "image", "image": 7}, "expected a Pillow image, a path, bytes or a URL, got int"),
        (cut_off, "truncated"),
        (noise(1, 1), "reads only text"),
    ]:
        with pytest.raises(HeddleError, match=rf"Prompt 1: Invalid messages\[0\].content\[1\]: .*{cause}") as caught:
            engine.chat([CHAT, [{"role": "user", "content": ["What?", part]}]])
        assert (caught.value.index, caught.value.param) == (1, "messages[0].content[1]")
