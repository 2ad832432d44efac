"""The scheduler and the server over a model whose sequences keep transformers' own cache."""

import signal

import openai
import psutil
import pytest
import torch
from small_models import small_model

from heddle.core.backends.transformers.own_cache import _tensors_in
from heddle.core.cache_layout import own_page_bytes
from heddle.core.models.hf_config import read_model_config
from heddle.core.runner import ModelRunner
from heddle.core.toy import toy_tokenizer
from stepping import SteppedWorker
from streams import Crowd
from support import eventually, fetch, open_backend, random_model, random_tokens

GREEDY = dict(temperature=0, repetition_penalty=1.0, frequency_penalty=0.0, logprobs=None)
FIELDS = {"falcon_h1": dict(mamba_d_ssm=64, mamba_n_heads=4, mamba_d_state=16, mamba_chunk_size=16), "mamba": {}}


def generated(model, prompt, count):
    options = dict(max_new_tokens=count, do_sample=False, eos_token_id=None)
    return model.generate(torch.tensor([prompt]), **options)[0, len(prompt) :].tolist()


@pytest.mark.parametrize("family", FIELDS)
def test_chunked_and_preempted_sequences_write_what_transformers_does_within_the_budget(tmp_path, family):
    model = random_model(tmp_path, family, **FIELDS[family])
    backend = open_backend(tmp_path, "transformers", quantize="int16")
    pages = 2 * backend.groups.pages_kept(60) + 1
    backend.allocate_cache(pages)
    worker = SteppedWorker(ModelRunner(backend), pages, budget=16, groups=backend.groups)
    prompts = [random_tokens(60)[:length] for length in (60, 1, 60, 45)]
    for index, prompt in enumerate(prompts):
        worker.add(index, prompt, 40, **GREEDY)
    budget = pages * own_page_bytes(read_model_config(tmp_path).own_cache)
    while worker.run(1).scheduler.stats.running or worker.scheduler.stats.waiting:
        caches = [sequence.cache for sequence in backend._steps._sequences.values()]
        assert sum(tensor.nbytes for tensor in _tensors_in(caches, set())) <= budget
    assert [worker.tokens[index] for index in range(4)] == [generated(model, prompt, 40) for prompt in prompts]
    assert worker.scheduler.stats.preemptions
    assert not any(worker.cached.values())
    assert worker.scheduler.stats.pages_in_use == 0


def test_a_sequence_on_which_transformers_fails_harms_no_other(tmp_path):
    model = random_model(tmp_path, "bloom")
    backend = open_backend(tmp_path, "transformers", quantize="int16")

    def fail_on_a_token(module, arguments):
        if (arguments[0] == 250).any():
            raise IndexError("out of range")

    backend._model.get_input_embeddings().register_forward_pre_hook(fail_on_a_token)
    worker = SteppedWorker(ModelRunner(backend), backend.pages, budget=2, groups=backend.groups)
    worker.add(0, [1, 250, 2, 3, 4, 5, 6], 20, **GREEDY).add(1, [1, 2, 3], 20, **GREEDY).run()
    assert worker.tokens == {0: [], 1: generated(model, [1, 2, 3], 20)}


def test_streams_grammars_and_recovery_work(heddle_server, tmp_path):
    random_model(tmp_path, "falcon_h1", **FIELDS["falcon_h1"])
    toy_tokenizer().save_pretrained(tmp_path)
    server = heddle_server(model=tmp_path)
    schema = dict(type="json_schema", json_schema=dict(name="answer", schema=dict(enum=["north", "south"])))
    chat = dict(messages=[dict(role="user", content="Where?")], response_format=schema)
    reply = fetch(f"{server.url}/v1/chat/completions", chat)[1]
    assert reply["choices"][0]["message"]["content"].strip() in ('"north"', '"south"')
    crowd = Crowd(server.url, 3, 150)
    eventually(lambda: crowd.events >= 20)
    psutil.Process(server.process.pid).children()[0].send_signal(signal.SIGKILL)
    eventually(lambda: fetch(f"{server.url}/health")[0] == 503)
    assert all(isinstance(answer, tuple) for answer in crowd.answers())


@pytest.mark.full
@pytest.mark.parametrize("model_type", ["qwen4_moe", "llama4", "granitemoehybrid", "falcon_h1", "deepseek_v4"])
def test_a_server_streams_what_transformers_writes(heddle_server, tmp_path, model_type):
    model = small_model(model_type)
    model.save_pretrained(tmp_path)
    tokenizer = toy_tokenizer()
    tokenizer.save_pretrained(tmp_path)
    server = heddle_server("--quantize", "int16", model=tmp_path)
    prompt = random_tokens(70, 250)
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none")
    options = dict(max_tokens=12, temperature=0, stream=True, extra_body=dict(ignore_eos=True))
    stream = client.completions.create(model="", prompt=prompt, **options)
    pieces = [chunk.choices[0].text for chunk in stream]
    server.stop()
    assert len(pieces) > 2
    assert "".join(pieces) == tokenizer.decode(generated(model, prompt, 12), skip_special_tokens=True)
