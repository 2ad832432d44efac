"""The metadata and the stored tensors of one model, which may be split over several files."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from heddle.core.errors import StartError, one_line
from heddle.core.weights.formats.gguf import ollama
from heddle.core.weights.formats.gguf.header import TensorInfo, read_header


class GGUFModel:
    """Keys are named without the architecture before them. It notes which are read, so that others can be refused."""

    def __init__(self, files: list[Path]) -> None:
        headers = [read_header(file) for file in files]
        self.file = files[0]
        self.stated_architecture = str(headers[0].metadata.get("general.architecture"))
        self.architecture = ollama.ARCHITECTURES.get(self.stated_architecture, self.stated_architecture)
        metadata = {key.removeprefix(f"{self.stated_architecture}."): each for key, each in headers[0].metadata.items()}
        self._metadata = {ollama.KEYS.get(key, key): value for key, value in metadata.items()} | metadata
        self._read_keys: set[str] = set()
        self.tensors = {
            ollama.usual_name(name): info
            for header in headers
            for name, info in header.tensors.items()
            if not ollama.is_extra(name, self.architecture)
        }

    def __getitem__(self, key: str) -> Any:
        self._read_keys.add(key)
        if key not in self._metadata:
            raise self._lack(f"{self.stated_architecture}.{key}")
        return self._metadata[key]

    def get(self, key: str, default: Any = None) -> Any:
        self._read_keys.add(key)
        return self._metadata.get(key, default)

    def unread(self) -> dict[str, Any]:
        return {key: value for key, value in self._metadata.items() if key not in self._read_keys}

    @property
    def layers(self) -> int:
        """The blocks for multi-token prediction come last, and are no layers of the model."""
        return int(self["block_count"] - self.get("nextn_predict_layers", 0))

    def per_layer(self, key: str) -> list[Any]:
        """A key has one value for all layers, or one for each."""
        values = self[key]
        if not isinstance(values, list):
            return [values] * self.layers
        if len(values) < self.layers:
            raise self.refusal(key)
        return values[: self.layers]

    def uniform(self, key: str, layers: list[int] | None = None) -> Any:
        """The one value that a key has in these layers, or in all. A layer that has no such part has 0."""
        values = self.per_layer(key)
        distinct = {value for layer, value in enumerate(values) if value and (layers is None or layer in layers)}
        if len(distinct) > 1:
            raise self.refusal(key)
        return distinct.pop() if distinct else 0

    def has(self, tensor: str) -> bool:
        """Whether any layer has the tensor."""
        return bool(self.layers_with(tensor))

    def layers_with(self, tensor: str) -> list[int]:
        return [layer for layer in range(self.layers) if f"blk.{layer}.{tensor}" in self.tensors]

    def stored(self, name: str) -> TensorInfo:
        if name not in self.tensors:
            raise self._lack(name)
        return self.tensors[name]

    def shape(self, name: str) -> tuple[int, ...]:
        return self.stored(name).shape

    def layer_shape(self, tensor: str) -> tuple[int, ...]:
        """In the first layer that has the tensor."""
        return self.shape(f"blk.{min(self.layers_with(tensor), default=0)}.{tensor}")

    @contextmanager
    def as_written(self) -> Iterator[None]:
        """For code that takes the keys at their word, though a file may have a text for a number, or 0 for a count."""
        try:
            self.stored(f"blk.{self.layers - 1}.attn_norm.weight")  # which bounds the loops over layers
            yield
        except (TypeError, ValueError, LookupError, ArithmeticError, RuntimeError) as error:
            raise StartError(f"{self.file} has metadata that fits no model ({one_line(error)[:200]}).") from None

    def _lack(self, what: str) -> StartError:
        return StartError(f"{self.file} is not a whole language model: it lacks {what!r}.")

    def refusal(self, key: str, value: object = None) -> StartError:
        return StartError(
            f"{self.file} sets {key} to {self._metadata.get(key, value)!r:.80}, which is not served from GGUF: "
            "serve its source model."
        )
