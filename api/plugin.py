"""The public module: all that a plugin may import from Heddle. The built-in plugins use nothing else."""

from heddle.api.blocks import Block, Blocks
from heddle.api.call import Call, Model
from heddle.api.caller import Caller
from heddle.api.embedding import Embedded
from heddle.api.errors import ApiError
from heddle.api.generation import Generation
from heddle.api.hooks import hookimpl
from heddle.api.job import (
    CallPiece,
    Candidate,
    Chat,
    Delta,
    Finish,
    Job,
    Message,
    Options,
    Prompt,
    ScoredToken,
    Shape,
    Temperature,
    TokenLimit,
    Tool,
    ToolCall,
    Usage,
)
from heddle.api.meter import Figures, Histogram
from heddle.api.options import Size
from heddle.api.records import Record
from heddle.api.routes import EVENTS, Route, Stream, to_json
from heddle.api.served import Kind
from heddle.api.templates import Template, Vocabulary
from heddle.api.tools import ToolFormat
from heddle.core.errors import StartError, TemplateError
from heddle.core.plan import MAX_TOP_LOGPROBS

__all__ = [
    "EVENTS",
    "MAX_TOP_LOGPROBS",
    "ApiError",
    "Block",
    "Blocks",
    "Call",
    "CallPiece",
    "Caller",
    "Candidate",
    "Chat",
    "Delta",
    "Embedded",
    "Figures",
    "Finish",
    "Generation",
    "Histogram",
    "Job",
    "Kind",
    "Message",
    "Model",
    "Options",
    "Prompt",
    "Record",
    "Route",
    "ScoredToken",
    "Shape",
    "Size",
    "StartError",
    "Stream",
    "Temperature",
    "Template",
    "TemplateError",
    "TokenLimit",
    "Tool",
    "ToolCall",
    "ToolFormat",
    "Usage",
    "Vocabulary",
    "hookimpl",
    "to_json",
]
