"""Prompts with images in the scheduler: the caches, the encoder's turns, preemption and drafts."""

import itertools
from types import SimpleNamespace

import pytest
from msgspec.structs import replace
from paging import FakeRunner, FakeTower, fake_image
from seeing import Seeing, noise, prompt_images, toy_idefics3
from vision_models import QUESTION, qwen3_5

from heddle.core.plan import FULL_ATTENTION, PAGE_SIZE, ImageDemand, ImageSpan, PromptImage
from heddle.core.runner import ModelRunner
from heddle.core.speculative.controller import SpeculationController
from heddle.core.step_cost import StepCost
from heddle.core.vision.encoder import WORK_BYTES, ImageEncoder
from heddle.scheduler import scheduler
from heddle.scheduler.startup import try_one_step
from stepping import Simulation, SteppedWorker, Timed
from support import random_tokens

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("idefics3")
    _, processor = toy_idefics3(folder)
    seeing = Seeing(folder, draft="self")
    seeing.image_tokens = processor.tokenizer.encode(seeing.config.vision.layout.expand(90, 90).text)
    return seeing


@pytest.fixture
def decoded(model, monkeypatch):
    """The files that the worker has decoded."""
    files = []
    preprocess = model.tower.preprocess
    monkeypatch.setattr(model.tower, "preprocess", lambda data: files.append(data) or preprocess(data))
    return files


def ask(worker, model, task_id, *seeds, question=0, new=8, **fields):
    """About a picture for each seed."""
    tokens = random_tokens(40) + model.image_tokens * len(seeds) + random_tokens(40, seed=question)
    images = prompt_images(model.config, tokens, [noise(90, 90, seed) for seed in seeds])
    return worker.add(task_id, tokens, new, images=images, **fields)


def test_two_images_under_one_question_share_only_the_text_before_them(model):
    worker = ask(model.worker(), model, 0, 1).run()
    ask(worker, model, 1, 2).run()
    assert worker.cached[1] == PAGE_SIZE
    assert worker.answer(1) == ask(model.worker(), model, 1, 2).run().answer(1)
    assert worker.scores[1] != ask(model.worker(), model, 1, 1).run().scores[1]


def test_an_image_in_the_prefix_cache_is_not_decoded_again_even_if_its_rows_are_gone(model, decoded):
    worker = model.worker(ImageEncoder(model.tower, 0, cache_bytes=0))
    for task_id, seed in enumerate([1, 2, 1]):
        ask(worker, model, task_id, seed).run()
    assert len(decoded) == 2
    assert worker.answer(2) == ask(model.worker(), model, 2, 1).run().answer(2)


def test_the_encoder_cache_serves_its_own_scope_alone(model, decoded):
    worker = model.worker()
    for task_id in range(3):  # as the choices of one request
        ask(worker, model, task_id, 1, logprobs_from=1)
    assert len(worker.run().tokens[2]) == 8
    assert len(decoded) == 1
    ask(worker, model, 3, 1, scope=b"another").run()
    assert (len(decoded), worker.cached[3]) == (2, 0)


def test_a_stream_goes_on_while_an_image_is_encoded_in_pieces(model, monkeypatch):
    monkeypatch.setattr(scheduler, "STEP_SECONDS", 0)  # one piece in each turn
    worker = model.worker().add(0, random_tokens(5), 1000, min_tokens=1000)
    ask(worker, model, 1, 1)
    for steps in itertools.count():
        assert len(worker.tokens[0]) == min(steps, 1000)
        if worker.tokens[1]:
            break
        worker.run(1)
    assert steps > 50
    monkeypatch.undo()
    worker.scheduler.cancel(0)
    assert worker.run().answer(1) == ask(model.worker(), model, 1, 1).run().answer(1)


def test_preemption_and_evicted_rows_change_no_byte(model):
    crowded = model.worker(ImageEncoder(model.tower, 0, cache_bytes=0), pages=13, budget=50)
    roomy = model.worker()
    for worker, task_id in itertools.product([crowded, roomy], range(3)):
        ask(worker, model, task_id, *[task_id, 7][: 1 + task_id % 2], new=70, min_tokens=70)
    assert crowded.run().scheduler.stats.preemptions
    assert (crowded.tokens, crowded.scores) == (roomy.run().tokens, roomy.scores)


def test_drafts_change_no_byte(model):
    backend = Timed(model.backend)
    cost = StepCost(clock=lambda: backend.now)
    encoder = ImageEncoder(model.tower, 0)
    runner = ModelRunner(backend, cost, SpeculationController(backend, cost, False), encoder)
    try_one_step(runner, model.groups)
    worker = SteppedWorker(runner, speculative=True, groups=model.groups, images=encoder)
    assert ask(worker, model, 0, 1, new=30).run().answer(0) == ask(model.worker(), model, 0, 1, new=30).run().answer(0)
    assert backend.rows(draft=True)


def test_an_image_that_fails_in_the_worker_ends_only_its_own_task(model):
    tokens = model.image_tokens + random_tokens(5)
    [image] = prompt_images(model.config, tokens, [noise(90, 90)])
    worker = model.worker().add(0, tokens, images=[replace(image, data=image.data[:100])])
    worker.add(1, tokens, images=[replace(image, digest=b"fewer tokens than rows", spans=image.spans[:1])])
    assert ask(worker, model, 2, 5).run().finishes == {0: "unencodable", 1: "unencodable", 2: "length"}
    assert worker.scheduler.stats.pages_in_use == 0


def test_a_cancelled_task_stops_its_encoding(model, monkeypatch):
    monkeypatch.setattr(scheduler, "STEP_SECONDS", 0)
    encoder = ImageEncoder(model.tower, 0)
    worker = ask(model.worker(encoder), model, 0, 1).run(3)
    assert encoder._encodings
    worker.scheduler.cancel(0)
    worker.run()
    assert not encoder._encodings
    assert not encoder._cache


def test_a_finished_task_leaves_no_file_in_the_runner(model):
    worker = ask(model.worker(), model, 0, 1).run()
    assert [image.data for slot in worker.runner._slots.values() for image in slot.images] == [b""]


def test_a_hybrids_follow_up_starts_from_a_snapshot_after_its_own_image(tmp_path):
    toy = qwen3_5(tmp_path)
    seeing = Seeing(tmp_path, tokenizer_size=256)
    first, second = noise(90, 50), noise(90, 50, 1)
    question = toy.inputs([first], QUESTION * 2)["input_ids"][0].tolist()

    def asked(worker, task_id, tokens, picture):
        return worker.add(task_id, tokens, 40, images=prompt_images(seeing.config, tokens, [picture])).run()

    worker = asked(seeing.worker(), 0, question, first)
    follow_up = question + worker.tokens[0] + list(range(50))
    asked(asked(worker, 1, follow_up, first), 2, follow_up, second)
    assert worker.cached[1] > len(question)
    assert worker.cached[2] == 0
    for task_id, picture in (1, first), (2, second):
        assert worker.answer(task_id) == asked(seeing.worker(), task_id, follow_up, picture).answer(task_id)


def fake_worker(cache_bytes=1000, **options):
    encoder = FakeTower().encoder(cache_bytes)
    return SteppedWorker(FakeRunner(FULL_ATTENTION, images=encoder), images=encoder, **options)


def test_a_failed_encoding_spares_a_stream_that_is_past_that_image():
    worker = fake_worker(cache_bytes=0)
    image = fake_image("a", 5, 10)
    worker.add(0, [1] * 20, 100, images=[image]).run(5)
    worker.add(1, [2] * 20, images=[fake_image("evicts it", 5, 10)]).run(5)
    worker.add(2, [3] * 20, images=[replace(image, data=b"too short")]).run()
    assert worker.finishes == {0: "length", 1: "length", 2: "unencodable"}


def test_a_full_encoder_cache_holds_encodings_back_only_while_prefill_can_drain_it():
    """Its reader may lack the pages of the sequence that waits for the next image."""
    encoder = FakeTower().encoder(cache_bytes=50)
    large, small = fake_image("large", 0, 100), fake_image("small", 0, 5)
    encoder.work(ImageDemand({large.digest: large}), 10, is_idle=True)
    for is_idle in False, True:
        encoder.work(ImageDemand({small.digest: small}, held={large.digest}), 10, is_idle)
        assert (encoder.has(large), encoder.has(small)) == (True, is_idle)


@pytest.mark.parametrize(
    ("percents", "begun"),
    [([400, 200, 30, 60], [400, 30, 60]), ([60, 50, 10, 300], [60, 300]), ([1, 2, 3, 4, 5], [1, 2, 3, 4])],
)
def test_encodings_share_their_memory_in_order_and_only_one_exceeds_it(percents, begun):
    encoder = FakeTower(bytes_per_row=WORK_BYTES // 100).encoder(cache_bytes=1000)
    images = [fake_image("a", 0, rows) for rows in percents]
    encoder.work(ImageDemand({image.digest: image for image in images}), 0, is_idle=True)
    assert [encoding.image.rows for encoding in encoder._encodings.values()] == begun
    for _ in images:
        encoder.work(ImageDemand({image.digest: image for image in images if not encoder.has(image)}), 10, is_idle=True)
    assert all(map(encoder.has, images))


def test_an_image_that_the_free_memory_cannot_hold_ends_only_its_own_task(model, decoded, monkeypatch, caplog):
    tokens = model.image_tokens + random_tokens(5)
    [image] = prompt_images(model.config, tokens, [noise(90, 90)])
    monkeypatch.setattr("heddle.core.vision.encoder.WORK_BYTES", 0)
    monkeypatch.setattr("heddle.core.vision.tower.free_memory", lambda: model.tower.working_bytes(image.rows))
    worker = model.worker().add(0, tokens * 2, images=[replace(image, digest=b"large", spans=[ImageSpan(0, 99)])])
    assert worker.add(1, tokens, images=[image]).run().finishes == {0: "unencodable", 1: "length"}
    assert "99 tokens need about" in caplog.text
    assert len(decoded) == 1


def test_cpu_time_counts_as_progress_only_while_the_tower_runs(monkeypatch):
    monkeypatch.setattr("time.process_time", itertools.count(1).__next__)
    tower, image, heartbeats = FakeTower(), fake_image("a", 0, 5), []
    encoder = tower.encoder(cache_bytes=1000)

    def encode(rows, pause):
        heartbeats.extend(encoder.progress() for _ in range(2))
        pause()

    tower.encode = encode
    encoder.work(ImageDemand({image.digest: image}), 0, is_idle=True)
    assert heartbeats[0] < heartbeats[1]
    assert encoder.progress() == encoder.progress()  # so that a step which hangs is still noticed


def test_a_prefill_that_stops_before_a_two_way_span_keeps_its_claim_to_pages():
    worker = fake_worker(pages=16, budget=128)
    images = [fake_image("a", start, 100, is_two_way=True) for start in (1, 102, 203, 304)]
    worker.add(0, [1] * 410, images=images).run(2)
    worker.add(1, [2] * 200, 30).run()
    assert worker.finishes == {0: "length", 1: "length"}
    assert not worker.scheduler.stats.preemptions


@pytest.mark.parametrize("budget", [100, 130, 512])
def test_neither_a_chunk_nor_a_cache_hit_splits_a_two_way_span(budget):
    encoded = SimpleNamespace(has=lambda image: True, work=lambda *_, **__: None)
    worker = SteppedWorker(Simulation(), budget=budget, images=encoded)
    images = [PromptImage(bytes([start]), b"", [ImageSpan(start, 100, is_two_way=True)]) for start in (40, 141)]
    worker.add(0, [1] * 250, images=images).add(1, [2] * 300).run()
    ends = set(itertools.accumulate(chunk.count for chunk in worker.chunks if chunk.slot == 0))
    assert 250 in ends
    assert not ends & {*range(41, 140), *range(142, 241)}
    assert all(sum(chunk.count for chunk in plan) <= budget + len(plan) for plan in worker.plans)

    worker.add(2, [1] * 241 + [3] * 9, images=images).run()  # its last full page ends within the second span
    assert worker.cached[2] == 32
