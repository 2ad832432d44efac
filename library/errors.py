"""The one exception that the library raises."""

from collections.abc import Iterator
from contextlib import contextmanager

from heddle.api.errors import ApiError
from heddle.core.errors import StartError


class HeddleError(Exception):
    """Bad input, a model that cannot load, or a request that failed. Its message is the one that the server gives."""

    def __init__(self, message: str, param: str | None = None, code: str | None = None, index: int | None = None):
        super().__init__(message)
        self.param = param  # the field at fault
        self.code = code  # such as "context_length_exceeded"
        self.index = index  # of the prompt or text at fault


@contextmanager
def translated_errors() -> Iterator[None]:
    try:
        yield
    except ApiError as error:
        raise HeddleError(error.message, error.param, error.code, error.index) from error.__cause__
    except StartError as error:
        raise HeddleError(str(error)) from None
