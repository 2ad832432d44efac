"""The back end for other model families: transformers runs the model, and attends over our paged KV cache."""

from collections.abc import Callable
from typing import Any

import torch
import transformers
from msgspec.structs import replace

from heddle.core.backends.base import Batch, Capacity, Sampled, Span
from heddle.core.backends.reference.attention import PagedAttention
from heddle.core.backends.reference.cache import PagedCache, page_bytes
from heddle.core.config import WorkerConfig
from heddle.core.errors import StartError, one_line
from heddle.core.plan import TableUpdate
from heddle.core.sampling.sampler import SampleRequest

Sample = Callable[[torch.Tensor, list[SampleRequest]], Callable[[], Sampled]]


class TransformersBackend:
    """To a decoder, a step's tokens look like one sequence, in which each token has its own position.

    An encoder takes its texts one by one.
    """

    step_tokens = 512
    logit_rows = 64
    runs_ahead = False
    draft = None
    profiles_memory = False
    page_bytes = staticmethod(page_bytes)

    def __init__(self, worker_config: WorkerConfig, capacity: Capacity, threads: int, device: torch.device) -> None:
        torch.set_num_threads(threads)
        self._config = worker_config.model
        self._attention_layers = self._config.attention_layers
        self._device = device
        self._calls = 0
        dtype = torch.bfloat16 if worker_config.bytes_per_weight == 2 else torch.float32
        self.arithmetic = f"transformers in {str(dtype).removeprefix('torch.')}; a seed's text may vary with the batch"
        self._model = _load(worker_config, dtype).to(device).eval().requires_grad_(False)
        if not self._config.pooler:
            self._cache = PagedCache(self._config, capacity, device, dtype)
            self._attention = PagedAttention(self._cache)
            # Sorting the vocabulary would take longer than a small model's step, so the device's own kernel samples.
            if device.type == "cuda":
                self._sample = _gpu_sampler(worker_config, self.logit_rows, device)
            else:
                self._sample = _cpu_sampler(worker_config, self.logit_rows)
            self._cache.allocate(1)  # enough for the check that follows
            self._take_over_attention(worker_config)

    def allocate_cache(self, pages: int) -> None:
        if not self._config.pooler:  # an encoder keeps the attention of transformers, which needs no cache
            self._cache.allocate(pages)

    def forward(self, batch: Batch) -> None:
        tokens = torch.tensor([batch.tokens], device=self._device)
        if pooler := self._config.pooler:
            lengths = [span.length for span in batch.spans]
            types = torch.tensor([batch.position_ids]).to(tokens) % pooler.token_types
            texts = map(self._encode, tokens.split(lengths, 1), types.split(lengths, 1))
            self._rows = torch.cat(list(texts))[batch.logit_indices]
            return
        self._cache.prepare(batch)
        inputs = dict(input_ids=tokens, position_ids=self._cache.positions[None], use_cache=False)
        self._rows = self._model(**inputs, logits_to_keep=torch.tensor(batch.logit_indices).to(tokens)).logits[0]

    def logits(self, first: int, count: int) -> torch.Tensor:
        self._logits = self._rows[first : first + count].float()
        return self._logits

    def sample(self, requests: list[SampleRequest]) -> Callable[[], Sampled]:
        return self._sample(self._logits, requests)

    def progress(self) -> int:
        return self._calls

    def _encode(self, tokens: torch.Tensor, types: torch.Tensor) -> torch.Tensor:
        self._calls += 1
        result = self._model(tokens, token_type_ids=types) if types.any() else self._model(tokens)
        return result.logits.expand(tokens.shape[1], -1) if "logits" in result else result.last_hidden_state[0]

    def _attend(
        self, module: Any, *heads: torch.Tensor, scaling: float | None = None, **options: Any
    ) -> tuple[torch.Tensor, None]:
        """An attention function as transformers calls it. `heads` begins with Q, K and V as [1, head, row, dim]."""
        self._calls += 1
        queries, keys, values = (each[0].transpose(0, 1) for each in heads[:3])
        layer = module.layer_idx
        if unsupported := [name for name in ("position_bias", "alibi") if options.get(name) is not None]:
            raise ValueError(f"its attention takes {unsupported[0]}")
        self._attention.store(layer, keys, values)
        config = self._attention_layers[layer]
        window = options.get("sliding_window") or config.window
        config = replace(config, window=window, scale=scaling or queries.shape[2] ** -0.5)
        outputs = self._attention.attend(layer, config, queries, options.get("s_aux"), options.get("softcap"))
        return outputs[None].contiguous(), None

    def _take_over_attention(self, worker_config: WorkerConfig) -> None:
        """Install the paged attention, and check that the logits stay the same.

        A model that keeps any state between steps other than its keys and values would give garbage.
        """
        tokens = torch.randint(worker_config.tokenizer_size, (9,), generator=torch.Generator().manual_seed(0)).tolist()
        try:
            expected = self._model(torch.tensor([tokens], device=self._device)).logits[0, -1].float()
            name = f"heddle_{id(self)}"
            transformers.AttentionInterface.register(name, self._attend)
            self._model.set_attn_implementation(name)
            self.forward(Batch(tokens[:7], [Span(0, 0, 7)], [], [TableUpdate(0, 0, [0])]))
            self.forward(Batch(tokens[7:], [Span(0, 7, 2)], [1]))
            error = (self.logits(0, 1)[0] - expected).norm() / (expected - expected.mean()).norm()
            tolerance = 1e-3 if worker_config.bytes_per_weight == 4 else 0.1
            if not self._calls or not error < tolerance:
                raise ValueError("it does not compute the same over a paged cache")
        except Exception as error:
            raise StartError(
                f"A model of type {self._config.family!r} cannot be served: {one_line(error)[:300]}."
            ) from None


def _load(worker_config: WorkerConfig, dtype: torch.dtype) -> Any:
    pooler = worker_config.model.pooler
    auto_class = transformers.AutoModelForCausalLM
    if pooler:
        auto_class = (
            transformers.AutoModelForSequenceClassification if pooler.pooling == "score" else transformers.AutoModel
        )
    options = dict(dtype=dtype, trust_remote_code=False, attn_implementation=None if pooler else "eager")
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    try:
        if worker_config.random_weights:
            return auto_class.from_config(transformers.AutoConfig.from_pretrained(worker_config.folder), **options)
        model, report = auto_class.from_pretrained(
            worker_config.folder, local_files_only=True, output_loading_info=True, **options
        )
    except Exception as error:
        raise StartError(
            f"transformers cannot load the weights in {worker_config.folder}: {one_line(error)[:300]}."
        ) from None
    if missing := sorted(name for name in report["missing_keys"] if not name.startswith("pooler.")):
        raise StartError(f"The checkpoint in {worker_config.folder} lacks the tensor {missing[0]}.")
    return model


def _gpu_sampler(worker_config: WorkerConfig, rows: int, device: torch.device) -> Sample:
    from heddle.core.backends.cuda import sampler
    from heddle.core.backends.cuda.gpu import Gpu

    gpu = Gpu(device)
    sampled = torch.empty(rows, dtype=torch.int32, device=device)

    def sample(logits: torch.Tensor, requests: list[SampleRequest]) -> Callable[[], Sampled]:
        return sampler.sample(gpu, logits.contiguous(), requests, worker_config.tokenizer_size, sampled)

    return sample


def _cpu_sampler(worker_config: WorkerConfig, rows: int) -> Sample:
    from heddle.core.backends.cpu.buffers import Buffer, RowCount
    from heddle.core.backends.cpu.linear import row_words
    from heddle.core.backends.cpu.sampler import CpuSampler
    from heddle.core.backends.cpu.thread_pool import ThreadPool

    vocab_size = worker_config.model.vocab_size
    floats = torch.zeros(rows, row_words(vocab_size)).numpy()
    buffer = Buffer(RowCount(rows), vocab_size, floats, floats)
    sampler = CpuSampler(buffer, worker_config.tokenizer_size, ThreadPool(1))

    def sample(logits: torch.Tensor, requests: list[SampleRequest]) -> Callable[[], Sampled]:
        buffer.count.set(len(logits))
        buffer.tensor().copy_(logits)
        sampled = sampler.sample(requests)
        return lambda: sampled

    return sample
