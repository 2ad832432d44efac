"""Tells whether a model's weights are the same: as at the start, by a stamp, and on another host, by a digest."""

import hashlib
from pathlib import Path

import msgspec

from heddle.core.config import WorkerConfig
from heddle.core.errors import StartError
from heddle.core.models.config import RopeConfig
from heddle.core.weights.files import weight_files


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
    # RoPE's frequencies may differ in their last bit between processors, and all ranks use the engine's.
    config = msgspec.structs.replace(worker_config.model, rope=RopeConfig(), sliding_rope=None)
    digest = hashlib.sha256(msgspec.json.encode(config))
    for file in _files(worker_config):
        with file.open("rb") as stream:
            digest.update(hashlib.file_digest(stream, "sha256").digest())
    return digest.hexdigest()


def _files(worker_config: WorkerConfig) -> list[Path]:
    weights = [] if worker_config.random_weights else weight_files(Path(worker_config.folder))
    adapters = [file for folder in worker_config.adapters for file in sorted(Path(folder).glob("adapter_*"))]
    return [file for file in weights + adapters if file.exists()]
