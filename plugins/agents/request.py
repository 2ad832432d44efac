"""The fields that other servers add to both dialects. Each is honoured or refused."""

from typing import Any

from msgspec import structs

from heddle.api.plugin import ApiError, Chat, Job, Shape
from heddle.plugins.openai.sampling import Sampling
from heddle.plugins.openai.shapes import only_shape
from heddle.plugins.openai.unsupported import OnlyTrue, Unsupported


class AgentRequest(Sampling, frozen=True, kw_only=True):
    model: str | None = None
    stream: bool | None = None
    chat_template: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    reasoning_effort: str | None = None

    add_generation_prompt: OnlyTrue = None
    add_special_tokens: Unsupported = None  # true would add a BOS to the template's own
    continue_final_message: Unsupported = None
    documents: Unsupported = None
    echo: Unsupported = None
    include_reasoning: OnlyTrue = None
    logprobs: Unsupported = None

    def extended(self, chat: Chat) -> Chat:
        """The dialect's chat, with these fields."""
        return structs.replace(
            chat,
            template=self.chat_template,
            variables=chat.variables | (self.chat_template_kwargs or {}),
            effort=chat.effort or self.reasoning_effort,
            adapt_system=True,
        )

    def chat_job(self, chat: Chat, shape: Shape | None, logprobs: int | None = None) -> Job:
        """`shape` comes from the dialect's own field for a format."""
        if (self.n_cmpl or self.n or 1) > 1:
            raise ApiError("Invalid n: this route gives one choice; use /v1/chat/completions for more.", param="n")
        job = self.with_one_choice().job_for([chat], streamed=bool(self.stream), logprobs=logprobs)
        return structs.replace(job, shape=only_shape(shape, job.shape))
