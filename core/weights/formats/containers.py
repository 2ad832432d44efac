"""Opens safetensors files and PyTorch's own. Each tensor is a view of its file: only what is used is read."""

import functools
import pickle
import zipfile
from pathlib import Path

import torch
from safetensors import safe_open

from heddle.core.errors import StartError
from heddle.core.weights.files import LazyTensor, Tensors, unreadable


def open_tensors(file: Path) -> Tensors:
    try:
        if file.suffix == ".safetensors":
            names = safe_open(file, framework="pt").keys()
            return {name: LazyTensor(file, functools.partial(_map_tensor, file, name)) for name in names}
        tensors = torch.load(file, "cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
        return {name: LazyTensor(file, tensor.detach) for name, tensor in tensors.items()}
    except Exception as error:  # an unpickler may raise anything
        if isinstance(error, pickle.UnpicklingError) and "GLOBAL" in str(error):
            raise StartError(f"{file} holds more than tensors, and loading it could run code.") from None
        raise unreadable(file, error) from None


def _map_tensor(file: Path, name: str) -> torch.Tensor:
    """Maps the file anew for each tensor, so that the memory is released with the tensor."""
    return safe_open(file, framework="pt").get_tensor(name)
