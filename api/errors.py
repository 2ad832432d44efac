"""The error that a client is told about. Each route gives it the shape of its dialect."""

import re
from typing import Any

import msgspec


class ApiError(Exception):
    def __init__(self, message: str, *, status: int = 400, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.message, self.status, self.param, self.code = message, status, param, code


def invalid(error: msgspec.ValidationError) -> ApiError:
    """Names the field, from msgspec's "Expected `int`, got `str` - at `$.n`"."""
    problem, _, place = str(error).partition(" - at ")
    path = place.rpartition("$")[2].strip(".`")
    if missing := re.fullmatch("Object missing required field `(.*)`", problem):
        path, problem = f"{path}.{missing[1]}".lstrip("."), "this field is required"
    problem = problem[0].lower() + problem[1:200].replace("`", "")
    return ApiError(f"Invalid {path or 'request body'}: {problem}.", param=path or None)


def openai_shape(error: ApiError) -> dict[str, Any]:
    """OpenAI's error body, which is also that of any route that names no other."""
    kind = "server_error" if error.status >= 500 else "invalid_request_error"
    return {"error": {"message": error.message, "type": kind, "param": error.param, "code": error.code}}
