"""All that a process needs to know to load its part of a model."""

import hashlib
from pathlib import Path
from typing import Literal

import msgspec
from msgspec import Struct

from heddle.core.architecture import Architecture, Rotary
from heddle.core.errors import StartError, size_text
from heddle.core.shard import shard_of
from heddle.core.weights.files import weight_files

BackendName = Literal["cpu", "triton", "reference", "transformers"]
DeviceName = Literal["cpu", "cuda"]
Quantize = Literal["int8", "int4"]
BITS: dict[Quantize | None, int | None] = {"int8": 8, "int4": 4, None: None}


class Setup(Struct, frozen=True, kw_only=True):
    """The first four are each host's own."""

    folder: str
    stamp: str = "[]"  # of the weights' files, as they were at the start
    adapters: list[str] = []  # their folders
    threads: int  # for all of the host's ranks
    architecture: Architecture
    drawable: int  # tokens that the tokenizer has; the output layer may have spare rows
    backend: BackendName
    device: DeviceName = "cpu"
    max_running: int
    max_context: int | None = None
    cache_memory: int | None = None
    stored_bits: float = 16  # for each weight of the checkpoint, once loaded
    quantize: Quantize | None = None
    memory_kept: int = 0  # for the weights of models that load later
    memory_share: float = 1  # of the rest, where other models need a cache too
    random_weights: bool = False
    examine: bool = False  # for `heddle check`

    @property
    def bytes_per_weight(self) -> float:
        if self.backend in ("cpu", "triton"):
            return min(self.stored_bits, {"int8": 8.5, "int4": 5.5, None: 16}[self.quantize]) / 8
        return 2 if (self.backend, self.device) == ("transformers", "cuda") else 4


class Place(Struct, frozen=True, kw_only=True):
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


def weight_bytes(setup: Setup, ranks: int, holders: range) -> int:
    shapes = (shard_of(setup.architecture, rank, ranks).shape(setup.architecture) for rank in holders)
    return int(sum(shape.parameters for shape in shapes) * setup.bytes_per_weight)


def check_weights_fit(setup: Setup, ranks: int, holders: range, free: int) -> int:
    """Returns the bytes that the ranks in `holders` will take."""
    if (size := weight_bytes(setup, ranks, holders)) > free:
        raise too_large(setup, f"The model's weights need {size_text(size)} of memory", free)
    return size


def too_large(setup: Setup, need: str, free: int) -> StartError:
    if setup.device == "cuda":
        advice = "spread it over more GPUs with --ranks, use --quantize, serve a smaller model, or use --device cpu"
        return StartError(f"{need}, but only {size_text(free)} is free on the GPU: {advice}.")
    return StartError(
        f"{need}, but only {size_text(free)} is free: use --quantize, serve a smaller model, or add hosts and --ranks."
    )


def stamp_of(setup: Setup) -> str:
    """Changes when a file of weights is written."""
    return repr([(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in _files(setup)])


def check_unchanged(setup: Setup) -> None:
    if stamp_of(setup) != setup.stamp:
        raise StartError(f"The weights in {setup.folder} have changed since the server started: start it again.")


def digest_of(setup: Setup) -> str:
    """The same on two hosts only if they have the same model, to the last byte of its weights."""
    # The frequencies may differ in their last bit between processors, and all ranks use the front's.
    shape = msgspec.structs.replace(setup.architecture, rotary=Rotary(), window_rotary=None)
    digest = hashlib.sha256(msgspec.json.encode(shape))
    for file in _files(setup):
        with file.open("rb") as stream:
            digest.update(hashlib.file_digest(stream, "sha256").digest())
    return digest.hexdigest()


def _files(setup: Setup) -> list[Path]:
    own = [] if setup.random_weights else weight_files(Path(setup.folder))
    adapters = [file for folder in setup.adapters for file in sorted(Path(folder).glob("adapter_*"))]
    return [file for file in own + adapters if file.exists()]
