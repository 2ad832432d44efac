"""The one exception that the library raises."""

from collections.abc import Iterator
from contextlib import contextmanager

from heddle.api.errors import ApiError
from heddle.core.errors import StartError, one_line


class HeddleError(Exception):
    """Bad input, a model that cannot load, or a request that failed. Its message is the one that the server gives."""

    def __init__(self, message: str, param: str | None = None, code: str | None = None, index: int | None = None):
        super().__init__(message)
        self.param = param  # the field at fault
        self.code = code  # such as "context_length_exceeded"
        self.index = index  # of the prompt or text at fault


def as_heddle_error(error: Exception) -> HeddleError:
    if isinstance(error, ApiError):
        return HeddleError(error.message, error.param, error.code)
    if isinstance(error, StartError):
        return HeddleError(str(error))
    # Here the server would answer 500, as for a plugin's template that raises.
    return HeddleError(f"Heddle failed with {type(error).__name__}: {one_line(error)}.")


def cause_of(error: Exception) -> BaseException | None:
    """What is worth showing in a traceback beside the HeddleError."""
    return error.__cause__ if isinstance(error, ApiError | StartError) else error


@contextmanager
def translated_errors() -> Iterator[None]:
    try:
        yield
    except HeddleError:
        raise
    except Exception as error:
        raise as_heddle_error(error) from cause_of(error)
