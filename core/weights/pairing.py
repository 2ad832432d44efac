"""Tells by their names which mmproj files may be a GGUF model's own, since many models may share a folder."""

import re
from collections.abc import Collection
from pathlib import PurePath

from msgspec import Struct

# The words in a name that differ among one model's files.
_VARIANT = re.compile(
    r"(?<![a-z0-9])"
    r"(mmproj|model|gguf|ud|i1|[it]?q\d(_[a-z0-9]{1,3})*|b?fp?(16|32)|(mx|nv)fp4(_moe)?|\d{5}-of-\d{5})"
    r"(?![a-z0-9])"
)
_PRECISIONS = r"(?<!b)fp?16", r"bf16", r"fp?32", r"q8"  # in order of preference


class Neighbors(Struct, frozen=True):
    """What the names of the GGUF files around a model say."""

    candidates: list[str]  # the mmproj files that are not named after another model, the best precision first
    are_named_alike: bool  # whether they are named after this model
    is_shared: bool  # whether there are other models

    @classmethod
    def of(cls, model_file: str, files: Collection[str]) -> "Neighbors":
        own = model_name(model_file)
        others = {model_name(file) for file in files if not is_mmproj(file) and "imatrix" not in file} - {own}
        mmprojs = sorted(filter(is_mmproj, files), key=lambda file: (_precision_rank(file), file))
        alike = [file for file in mmprojs if own and model_name(file) == own]
        unclaimed = [file for file in mmprojs if model_name(file) not in others - {""}]
        return cls(alike or unclaimed, bool(alike), bool(others))


def is_mmproj(file: str) -> bool:
    name = PurePath(file).name.lower()
    return "mmproj" in name and not name.startswith(".")


def model_name(text: str) -> str:
    """Of a file's name or a header's `general.name`, the letters and digits that name a model. There may be none."""
    return re.sub(r"[\W_]", "", _VARIANT.sub("", PurePath(text).name.lower()))


def _precision_rank(file: str) -> int:
    ranks = (rank for rank, pattern in enumerate(_PRECISIONS) if re.search(pattern, file.lower()))
    return next(ranks, len(_PRECISIONS))
