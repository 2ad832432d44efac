"""What passes between the front and the ranks: MessagePack, each message after its length."""

import asyncio
from typing import Literal

import msgspec
from msgspec import Struct

from heddle.core.config import RankPlacement, WorkerConfig
from heddle.core.plan import PoolingParams, SamplingParams, Score
from heddle.core.self_check_report import SelfCheckReport

HEADER = 4  # bytes of length
HEARTBEAT_SECONDS = 0.5

# "paused" answers a Pause.
# The last three are failures: the logits were not numbers; the task kills the engine; a host cannot be reached.
Finish = Literal["paused", "stop", "length", "broken", "fatal", "stranded"]


class Load(Struct, frozen=True, tag=True):
    worker_config: WorkerConfig
    place: RankPlacement


class Task(Struct, frozen=True, tag=True, kw_only=True):
    """One sequence to generate. A request with several prompts or choices is several tasks."""

    id: int
    tokens: bytes  # int32, since thousands of long ones may wait: the prompt, and whatever has been generated already
    prompt_length: int
    max_tokens: int
    logprobs_from: int  # as in a Seat
    sampling: SamplingParams
    pooling: PoolingParams | None = None  # for an embedder or a reranker
    scope: bytes = b""  # only tasks of one scope share cached pages
    adapter: int = -1
    caller: str = ""
    weight: float = 1  # of the caller's share
    streamed: bool = False  # someone is waiting for each token


class Cancel(Struct, frozen=True, tag=True):
    id: int


class Pause(Cancel, frozen=True, tag=True):
    """The engine says when it has dropped the task. No token follows that, so the task can be sent again."""


class Loading(Struct, frozen=True, tag=True):
    stage: str
    share: float


class Ready(Struct, frozen=True, tag=True):
    context: int
    cache_tokens: int
    arithmetic: str
    draft: str | None = None
    self_check_report: SelfCheckReport | None = None  # if the setup asked for them


class Failure(Struct, frozen=True, tag=True):
    """A rank cannot go on."""

    reason: str
    final: bool = False  # a restart would not help


class Heartbeat(Struct, frozen=True, tag=True):
    progress: int  # grows while the rank works, and while rank 0 waits for work


class Update(Struct, frozen=True, array_like=True):
    id: int
    tokens: list[int]
    scores: list[Score]  # of the prompt's tokens first, if those were asked for
    cached: int  # prompt tokens that were not computed for this task
    begun_at: float  # when its first step was planned, on the host's monotonic clock
    finish: Finish | None
    vector: bytes = b""  # an encoder's result, in float32


class Stats(Struct, frozen=True, array_like=True):
    running: int = 0
    waiting: int = 0
    pages_in_use: int = 0
    preemptions: int = 0  # since the engine started


class StepOutput(Struct, frozen=True, tag=True):
    updates: list[Update]
    stats: Stats


Command = Load | Task | Cancel | Pause
Report = Loading | Ready | Failure | Heartbeat | StepOutput

decode_commands = msgspec.msgpack.Decoder(list[Command]).decode
decode_report = msgspec.msgpack.Decoder(Report).decode


def frame(message: object) -> bytes:
    body = msgspec.msgpack.encode(message)
    return len(body).to_bytes(HEADER) + body


async def read_frame(reader: asyncio.StreamReader, limit: int = 2**32) -> bytes:
    """Raises EOFError or OSError when the other end is gone."""
    if (size := int.from_bytes(await reader.readexactly(HEADER))) > limit:
        raise EOFError
    return await reader.readexactly(size)
