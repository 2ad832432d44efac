"""The CPU back end's own promises."""

import itertools

import numpy as np
import pytest
import torch

from heddle.core.backends.base import Batch, Span
from heddle.core.backends.cpu.call_table import CallTable
from heddle.core.backends.cpu.compiler import Ints, Kernel
from heddle.core.backends.cpu.primitives import atomic_add, atomic_load
from heddle.core.backends.cpu.thread_pool import MAX_ENTRIES, ThreadPool
from heddle.core.toy import toy_model
from support import logits_of, open_backend, random_model, random_tokens

TOKENS = random_tokens(1100)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    toy_model(hidden_size=72, num_attention_heads=6, head_dim=20, intermediate_size=101).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def whole(folder):
    return logits_of(open_backend(folder), (0, 0, TOKENS))


@pytest.mark.parametrize("threads", [1, 3, 9])
def test_logits_have_the_same_bits_in_any_chunks_beside_any_sequence_on_any_threads(folder, whole, threads):
    backend = open_backend(folder, threads=threads)
    pieces = []
    for start, end in itertools.pairwise([0, 1, 2, 15, 33, 34, 200, 511, 512, 513, 514, 1023, 1030, 1099, 1100]):
        other = random_tokens(1 + start % 23, seed=start)
        pieces.append(logits_of(backend, (2, 0, other), (3, start, TOKENS[start:end]))[len(other) :])
    assert torch.equal(torch.cat(pieces), whole)


def test_nan_left_in_the_unused_end_of_a_page_has_no_effect(folder, whole):
    backend = open_backend(folder)
    backend.recorder.cache[:] = 0x7FC07FC0
    pieces = [logits_of(backend, (0, start, TOKENS[start:end])) for start, end in [(0, 5), (5, 6), (6, 7), (7, 45)]]
    assert torch.equal(torch.cat(pieces), whole[:45])


def test_a_nan_reaches_the_logits_of_its_own_sequence_alone(tmp_path):
    model = toy_model(hidden_size=72, num_attention_heads=6, head_dim=12)
    model.model.embed_tokens.weight.data[7, 3] = torch.nan
    model.save_pretrained(tmp_path)
    backend = open_backend(tmp_path)
    clean = logits_of(backend, (0, 0, [1, 2, 3]))
    both = logits_of(backend, (1, 0, [7, 2, 3]), (0, 0, [1, 2, 3]))
    assert both[:3].isnan().all()
    assert torch.equal(both[3:], clean)
    assert torch.equal(logits_of(backend, (1, 0, [1, 2, 3])), clean)


@pytest.mark.parametrize(("window", "bundled"), [(None, True), (490, True), (40, False)])
def test_sequences_that_share_pages_get_the_bits_that_each_gets_alone(tmp_path, window, bundled):
    """They diverge in different partitions, and some have several rows."""
    random_model(tmp_path, "mistral", num_attention_heads=2, num_key_value_heads=2, sliding_window=window)
    backend = open_backend(tmp_path, threads=1)  # so that a bundle is one job
    alone = open_backend(tmp_path)
    logits_of(backend, (0, 0, TOKENS[:600]))
    batch = Batch()
    expected = []
    for slot, (shared, private, last) in enumerate([(576, 24, 2), (512, 0, 1), (64, 500, 3), (32, 1, 1)]):
        tokens = TOKENS[:shared] + (
            random_tokens(private + last, seed=slot) if slot else TOKENS[shared:][: private + last]
        )
        [first], [own] = backend.tables[0], backend.tables[slot]
        table = [own._replace(pages=first.pages[: shared // 32] + own.pages[shared // 32 :])]
        backend.forward(Batch(tokens[shared:-last], [Span(slot, shared, private)], [], table))
        batch.add(slot, shared + private, tokens[-last:], -1)
        expected.append(logits_of(alone, (0, 0, tokens))[-last:])
    batch.logit_indices = [*range(len(batch.tokens))]
    backend.forward(batch)
    assert any(tasks.jobs[0] < 4 for tasks in backend.recorder.layout._tasks.values()) == bundled
    assert torch.equal(backend.logits(0, len(batch.tokens)), torch.cat(expected))


@Kernel
def note_what_is_done(task: int, thread: int, done: Ints, seen: Ints) -> None:
    seen[task] = atomic_load(done)
    atomic_add(done, 1)


def test_a_table_of_two_segments_runs_each_task_once_and_each_entry_in_turn():
    table = CallTable()
    pool = ThreadPool(5)
    between = []
    count = np.zeros(1, np.int64)
    done = np.zeros(1, np.int64)
    seen = np.zeros((MAX_ENTRIES + 9, 24), np.int64)
    for entry, row in enumerate(seen):
        table.add(note_what_is_done, count, 3, done, row)
        if entry == 4:
            table.cut(lambda: between.append(done[0]))
    for count[0] in (8, 0, 1):
        done[0] = 0
        tasks = 3 * count[0]
        table.replay(pool.run)
        assert (between.pop(), done[0]) == (5 * tasks, len(seen) * tasks)
        assert (seen[:, :tasks] // max(tasks, 1) == np.arange(len(seen))[:, None]).all()
