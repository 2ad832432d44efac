"""A tensor with no floats of its own, which lets transformers' code hold weights in Heddle's formats."""

from collections.abc import Callable
from typing import Any, ClassVar, Self

import torch
from torch.utils._pytree import tree_map_only

Handler = Callable[..., Any]  # takes a torch function's arguments, and returns NotImplemented for those it cannot serve


class Placeholder(torch.Tensor):
    """A subclass serves the torch functions in its `handlers`. Any other gets `floats()`, which is slow but right."""

    handlers: ClassVar[dict[Any, Handler]]

    def __init_subclass__(cls) -> None:
        same_values = torch.Tensor.detach, torch.Tensor.contiguous, torch.Tensor.float, torch.Tensor.to
        data = torch.Tensor.data.__get__  # type: ignore[attr-defined]
        cls.handlers = dict.fromkeys((*same_values, data), lambda self, *arguments, **options: self)

    @classmethod
    def shaped(cls, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Self:
        return torch.Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)

    @classmethod
    def handles(cls, *functions: Any) -> Callable[[Handler], Handler]:
        def register(handler: Handler) -> Handler:
            cls.handlers.update(dict.fromkeys(functions, handler))
            return handler

        return register

    def are_matrix_axes(self, dim0: int, dim1: int) -> bool:
        """Whether they are the last two, in either order."""
        return {dim0 % self.ndim, dim1 % self.ndim} == {self.ndim - 2, self.ndim - 1}

    def floats(self) -> torch.Tensor:
        raise NotImplementedError

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        options = options or {}
        if (handler := cls.handlers.get(function)) and (result := handler(*arguments, **options)) is not NotImplemented:
            return result
        with torch._C.DisableTorchFunctionSubclass():  # which answers for the shape, and dispatches all else
            return function(*arguments, **options)

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:  # type: ignore[override]
        if function._schema.is_mutable and isinstance(arguments[0], Placeholder):
            raise ValueError(f"it changes a packed matrix in place, by {function}")
        with torch.inference_mode(False):  # a view of a parameter may not be an inference tensor
            arguments, options = tree_map_only(Placeholder, lambda each: each.floats(), (arguments, options or {}))
            return function(*arguments, **options)
