"""All that a process needs to know to load its part of a model."""

import hashlib
from pathlib import Path
from typing import Literal

import msgspec
from msgspec import Struct

from heddle.core.distributed.sharding import shard_of
from heddle.core.errors import StartError, size_text
from heddle.core.models.config import ModelConfig, Rotary
from heddle.core.weights.files import weight_files

BackendName = Literal["cpu", "triton", "reference", "transformers"]
DeviceName = Literal["cpu", "cuda"]
Quantize = Literal["int16", "int8", "w8a8", "int4"]
DraftKind = Literal["off", "lookup", "self"]
DRAFT_BITS = 5
GROUP_BITS = 0.5  # for each weight, of its group's step and centre


def cpu_bits(shape: ModelConfig, quantize: Quantize | None) -> int:
    """The most that a weight keeps on the CPU's kernels. Generating is bound by memory, and encoding is not.

    Ten bits with a scale for each 32 disturb a product less than rounding its inputs to bfloat16 does.
    """
    return 8 if quantize == "w8a8" else 16 if shape.pooler or quantize == "int16" else 10


class WorkerConfig(Struct, frozen=True, kw_only=True):
    """The first four are each host's own."""

    folder: str
    stamp: str = "[]"  # of the weights' files, as they were at the start
    adapters: list[str] = []  # their folders
    threads: int  # for all of the host's ranks
    model: ModelConfig
    tokenizer_size: int  # tokens that the tokenizer has; the output layer may have spare rows
    backend: BackendName
    device: DeviceName = "cpu"
    max_running: int
    max_context: int | None = None
    cache_memory: int | None = None
    stored_bits: float = 16  # for each weight of the checkpoint, once loaded
    quantize: Quantize | None = None
    draft: "DraftKind | WorkerConfig | None" = None  # by default itself, if there is memory to spare
    memory_kept: int = 0  # for the weights of models that load later
    memory_share: float = 1  # of the rest, where other models need a cache too
    random_weights: bool = False
    examine: bool = False  # for `heddle check`

    @property
    def speculates(self) -> bool:
        """Only where a row's logits have the same bits in any batch, and a step waits for the one before."""
        return self.backend == "cpu" and self.draft != "off" and not self.model.pooler

    @property
    def bytes_per_weight(self) -> float:
        if self.quantize == "w8a8" and self.backend == "cpu":
            return 1
        if self.backend in ("cpu", "triton"):
            most = cpu_bits(self.model, self.quantize) + GROUP_BITS if self.backend == "cpu" else 16
            return min(self.stored_bits, most, {"int8": 8.5, "int4": 5.5}.get(self.quantize or "", 16)) / 8
        return 2 if (self.backend, self.device) == ("transformers", "cuda") else 4


class RankPlacement(Struct, frozen=True, kw_only=True):
    """One rank's place among the others."""

    rank: int = 0
    ranks: int = 1
    first_local: int = 0  # of the ranks on this host
    local_count: int = 1
    address: str = "127.0.0.1"  # at which the others reach this host
    store: tuple[str, int] = ("127.0.0.1", 0)  # where they meet
    store_socket: int | None = None  # rank 0's descriptor for that
    shared_memory: int | None = None  # a descriptor that all ranks have, if all are on one host

    @property
    def local(self) -> range:
        return range(self.first_local, self.first_local + self.local_count)


def weight_bytes(worker_config: WorkerConfig, ranks: int, holders: range) -> int:
    """With a draft that was asked for."""
    own = int(_parameters(worker_config, ranks, holders) * worker_config.bytes_per_weight)
    return own + (
        draft_bytes(worker_config, ranks, holders)
        if worker_config.draft == "self" or isinstance(worker_config.draft, WorkerConfig)
        else 0
    )


def draft_bytes(worker_config: WorkerConfig, ranks: int, holders: range) -> int:
    draft = worker_config.draft if isinstance(worker_config.draft, WorkerConfig) else worker_config
    return int(_parameters(draft, ranks, holders) * (DRAFT_BITS + GROUP_BITS) / 8)


def _parameters(worker_config: WorkerConfig, ranks: int, holders: range) -> int:
    return sum(shard_of(worker_config.model, rank, ranks).shape(worker_config.model).parameters for rank in holders)


def check_weights_fit(worker_config: WorkerConfig, ranks: int, holders: range, free: int) -> int:
    """Returns the bytes that the ranks in `holders` will take."""
    if (size := weight_bytes(worker_config, ranks, holders)) > free:
        raise too_large(worker_config, f"The model's weights need {size_text(size)} of memory", free)
    return size


def too_large(worker_config: WorkerConfig, need: str, free: int) -> StartError:
    if worker_config.device == "cuda":
        advice = "spread it over more GPUs with --ranks, use --quantize, serve a smaller model, or use --device cpu"
        return StartError(f"{need}, but only {size_text(free)} is free on the GPU: {advice}.")
    return StartError(
        f"{need}, but only {size_text(free)} is free: use --quantize, serve a smaller model, or add hosts and --ranks."
    )


def stamp_of(worker_config: WorkerConfig) -> str:
    """Changes when a file of weights is written."""
    return repr([(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in _files(worker_config)])


def check_unchanged(worker_config: WorkerConfig) -> None:
    if stamp_of(worker_config) != worker_config.stamp:
        raise StartError(
            f"The weights in {worker_config.folder} have changed since the server started: start it again."
        )


def digest_of(worker_config: WorkerConfig) -> str:
    """The same on two hosts only if they have the same model, to the last byte of its weights."""
    # The frequencies may differ in their last bit between processors, and all ranks use the front's.
    shape = msgspec.structs.replace(worker_config.model, rotary=Rotary(), window_rotary=None)
    digest = hashlib.sha256(msgspec.json.encode(shape))
    for file in _files(worker_config):
        with file.open("rb") as stream:
            digest.update(hashlib.file_digest(stream, "sha256").digest())
    return digest.hexdigest()


def _files(worker_config: WorkerConfig) -> list[Path]:
    own = [] if worker_config.random_weights else weight_files(Path(worker_config.folder))
    adapters = [file for folder in worker_config.adapters for file in sorted(Path(folder).glob("adapter_*"))]
    return [file for file in own + adapters if file.exists()]
