"""The public module: all that a plugin may import from Heddle. The built-in plugins use nothing else."""

from heddle.api.call import Call, Model
from heddle.api.errors import ApiError
from heddle.api.generation import Generation
from heddle.api.hooks import hookimpl
from heddle.api.job import Candidate, Chat, Delta, Job, Message, Options, Prompt, ScoredToken, TokenLimit, Usage
from heddle.api.routes import Route, Stream
from heddle.core.plan import MAX_TOP_LOGPROBS

__all__ = [
    "MAX_TOP_LOGPROBS",
    "ApiError",
    "Call",
    "Candidate",
    "Chat",
    "Delta",
    "Generation",
    "Job",
    "Message",
    "Model",
    "Options",
    "Prompt",
    "Route",
    "ScoredToken",
    "Stream",
    "TokenLimit",
    "Usage",
    "hookimpl",
]
