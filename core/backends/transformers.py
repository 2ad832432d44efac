"""The back end for families that we lack: transformers runs the model, and its attention goes over our paged cache."""

from collections.abc import Callable
from typing import Any

import torch
import transformers

from heddle.core.backends.base import Batch, Capacity, Sampled, Span
from heddle.core.backends.reference.attention import PagedAttention
from heddle.core.config import WorkerConfig
from heddle.core.errors import StartError, one_line
from heddle.core.models.config import ModelConfig
from heddle.core.sampling.sampler import SampleRequest

Sample = Callable[[torch.Tensor, list[SampleRequest]], Callable[[], Sampled]]


class TransformersBackend:
    """A step's tokens pass for one sequence, each with its own position. An encoder takes its texts one by one."""

    step_tokens, logit_rows, runs_ahead, draft = 512, 64, False, None
    profiles_memory = False

    @staticmethod
    def page_bytes(shape: ModelConfig) -> int:
        return 4 * shape.page_values

    def __init__(self, worker_config: WorkerConfig, capacity: Capacity, threads: int, device: torch.device) -> None:
        torch.set_num_threads(threads)
        self._shape, self._device, self._calls = worker_config.model, device, 0
        dtype = torch.bfloat16 if worker_config.bytes_per_weight == 2 else torch.float32
        self.arithmetic = f"transformers in {str(dtype).removeprefix('torch.')}; a seed's text may vary with the batch"
        self._model = _load(worker_config, dtype).to(device).eval().requires_grad_(False)
        if not self._shape.pooler:
            self._paged = PagedAttention(self._shape, capacity, device, dtype)
            self._sample = _sampler(worker_config, self.logit_rows, device)
            self._paged.allocate_cache(1)  # enough for the check that follows
            self._take_over_attention(worker_config)

    def allocate_cache(self, pages: int) -> None:
        if not self._shape.pooler:  # an encoder keeps the attention of transformers, which needs no cache
            self._paged.allocate_cache(pages)

    def forward(self, batch: Batch) -> None:
        tokens = torch.tensor([batch.tokens], device=self._device)
        if encoding := self._shape.pooler:
            lengths, types = (
                [span.length for span in batch.spans],
                torch.tensor([batch.places]).to(tokens) % encoding.types,
            )
            texts = map(self._encode, tokens.split(lengths, 1), types.split(lengths, 1))
            self._rows = torch.cat(list(texts))[batch.logit_indices]
            return
        self._paged.describe(batch)
        inputs = dict(input_ids=tokens, position_ids=self._paged.positions[None], use_cache=False)
        self._rows = self._model(**inputs, logits_to_keep=torch.tensor(batch.logit_indices).to(tokens)).logits[0]

    def logits(self, first: int, count: int) -> torch.Tensor:
        self._logits = self._rows[first : first + count].float()
        return self._logits

    def sample(self, draws: list[SampleRequest]) -> Callable[[], Sampled]:
        return self._sample(self._logits, draws)

    def progress(self) -> int:
        return self._calls

    def _encode(self, tokens: torch.Tensor, types: torch.Tensor) -> torch.Tensor:
        self._calls += 1
        result = self._model(tokens, **({"token_type_ids": types} if types.any() else {}))
        return result.logits.expand(tokens.shape[1], -1) if "logits" in result else result.last_hidden_state[0]

    def _attend(
        self, module: Any, *heads: torch.Tensor, scaling: float | None = None, **options: Any
    ) -> tuple[torch.Tensor, None]:
        self._calls += 1
        (queries, keys, values), layer = (each[0].transpose(0, 1) for each in heads[:3]), module.layer_idx
        if others := [name for name in ("s_aux", "position_bias", "alibi") if options.get(name) is not None]:
            raise ValueError(f"its attention takes {others[0]}")
        self._paged.store(layer, keys, values)
        window, scale = (
            options.get("sliding_window") or self._shape.windows.get(layer),
            scaling or queries.shape[2] ** -0.5,
        )
        return self._paged.attend(layer, queries, scale, window, options.get("softcap"))[None].contiguous(), None

    def _take_over_attention(self, worker_config: WorkerConfig) -> None:
        """A model that keeps any other state between steps would give garbage, so it is compared with itself."""
        tokens = torch.randint(worker_config.tokenizer_size, (9,), generator=torch.Generator().manual_seed(0)).tolist()
        try:
            expected = self._model(torch.tensor([tokens], device=self._device)).logits[0, -1].float()
            transformers.AttentionInterface.register(name := f"heddle_{id(self)}", self._attend)
            self._model.set_attn_implementation(name)
            self.forward(Batch(tokens[:7], [Span(0, 0, 7)], [], [(0, 0, [0])]))
            self.forward(Batch(tokens[7:], [Span(0, 7, 2)], [1]))
            error = (self.logits(0, 1)[0] - expected).norm() / (expected - expected.mean()).norm()
            if not self._calls or not error < (1e-3 if worker_config.bytes_per_weight == 4 else 0.1):
                raise ValueError("it does not compute the same over a paged cache")
        except Exception as error:
            raise StartError(
                f"A model of type {self._shape.family!r} cannot be served: {one_line(error)[:300]}."
            ) from None


def _load(worker_config: WorkerConfig, dtype: torch.dtype) -> Any:
    encoding, kind = worker_config.model.pooler, transformers.AutoModelForCausalLM
    if encoding:
        kind = (
            transformers.AutoModelForSequenceClassification if encoding.pooling == "score" else transformers.AutoModel
        )
    options = dict(dtype=dtype, trust_remote_code=False, attn_implementation=None if encoding else "eager")
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    try:
        if worker_config.random_weights:
            return kind.from_config(transformers.AutoConfig.from_pretrained(worker_config.folder), **options)
        model, report = kind.from_pretrained(
            worker_config.folder, local_files_only=True, output_loading_info=True, **options
        )
    except Exception as error:
        raise StartError(
            f"transformers cannot load the weights in {worker_config.folder}: {one_line(error)[:300]}."
        ) from None
    if missing := sorted(name for name in report["missing_keys"] if not name.startswith("pooler.")):
        raise StartError(f"The checkpoint in {worker_config.folder} lacks the tensor {missing[0]}.")
    return model


def _sampler(worker_config: WorkerConfig, rows: int, device: torch.device) -> Sample:
    """The device's own kernel, since sorting the vocabulary would take longer than a small model's step."""
    if device.type == "cuda":
        from heddle.core.backends.cuda import gpu, sampler

        own, drawn = gpu.Gpu(device), torch.empty(rows, dtype=torch.int32, device=device)
        return lambda logits, draws: sampler.sample(
            own, logits.contiguous(), draws, worker_config.tokenizer_size, drawn
        )
    from heddle.core.backends.cpu.buffers import Buffer, Count
    from heddle.core.backends.cpu.linear import row_words
    from heddle.core.backends.cpu.sampler import CpuSampler
    from heddle.core.backends.cpu.thread_pool import Team

    floats = torch.zeros(rows, row_words(vocabulary := worker_config.model.vocab_size)).numpy()
    drawing = CpuSampler(
        buffer := Buffer(Count(rows), vocabulary, floats, floats), worker_config.tokenizer_size, Team(1)
    )

    def sample(logits: torch.Tensor, draws: list[SampleRequest]) -> Callable[[], Sampled]:
        buffer.count.set(len(logits))
        buffer.tensor().copy_(logits)
        tokens = drawing.sample(draws)
        return lambda: tokens

    return sample
