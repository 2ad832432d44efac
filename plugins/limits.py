"""Limits on each caller's concurrent requests and tokens a minute."""

import math
import time
from collections import defaultdict
from typing import Annotated, Any

from msgspec import Meta, Struct

from heddle.api.plugin import ApiError, Call, Chat, Job, Prompt, Record, hookimpl

LETTERS_PER_TOKEN = 4
USUAL_ANSWER = 256  # tokens held for a choice that has no max_tokens


class Settings(Struct, frozen=True):
    concurrent_requests: Annotated[int, Meta(ge=0, description="For each caller. 0 is no limit.")] = 0
    tokens_per_minute: Annotated[int, Meta(ge=0, description="For each caller, prompts included. 0 is no limit.")] = 0


class Account:
    """Tokens are owed, and the debt is paid off evenly. A request starts while less than a minute's worth is owed."""

    def __init__(self) -> None:
        self.held: dict[str, int] = {}  # a guess at the tokens of each live call
        self.rate = 0  # tokens a minute
        self._owed, self._since = 0.0, time.monotonic()

    def owed(self, more: int = 0) -> float:
        now = time.monotonic()
        self._owed = max(self._owed - (now - self._since) * self.rate / 60, 0) + more if self.rate else 0
        self._since = now
        return self._owed


class Limits:
    def __init__(self) -> None:
        self._accounts: defaultdict[str, Account] = defaultdict(Account)

    @hookimpl
    def settings(self) -> type[Settings]:
        return Settings

    @hookimpl(trylast=True)  # after other plugins have changed the job
    def admit(self, call: Call[Any], job: Job, settings: Settings) -> None:
        terms = call.terms
        most = settings.concurrent_requests if terms.concurrent_requests is None else terms.concurrent_requests
        rate = settings.tokens_per_minute if terms.tokens_per_minute is None else terms.tokens_per_minute
        if not most and not rate:
            return
        account = self._accounts[call.caller]
        account.rate = rate

        def settle(record: Record) -> None:
            del account.held[call.id]
            account.owed(record.prompt_tokens + record.completion_tokens)

        try:
            if call.id not in account.held:  # a call's further jobs are part of a request that has been let in
                _check(account, most)
                call.at_end(settle)
            account.held[call.id] = account.held.get(call.id, 0) + _guess(job)
        finally:
            call.reply_headers.update(_headers(account, most))


def _check(account: Account, most: int) -> None:
    if (rate := account.rate) and (owed := account.owed()) + (held := sum(account.held.values())) >= rate:
        # What running requests hold may come back at any time.
        wait = math.floor(max(owed - rate, 0) * 60 / rate) + 1
        raise _refusal(f"{rate} tokens a minute, of which {owed:.0f} are used and running requests hold {held}", wait)
    if most and len(account.held) >= most:
        raise _refusal(f"{most} concurrent request{'s' * (most > 1)}", 1)


def _refusal(limit: str, seconds: int) -> ApiError:
    message = f"You have reached your limit of {limit}. Try again in {seconds} s."
    return ApiError(message, status=429, code="rate_limit_exceeded", headers={"Retry-After": str(seconds)})


def _guess(job: Job) -> int:
    """So that a burst cannot pass before any of it has been counted."""
    asked = job.defaults.max_tokens if job.options.max_tokens is None else job.options.max_tokens
    answer = USUAL_ANSWER if asked is None or asked < 0 else asked
    choices = job.options.best_of or job.options.n or 1
    return sum(_length(prompt) + choices * answer for prompt in job.prompts)


def _length(prompt: Prompt) -> int:
    if isinstance(prompt, Chat):
        return sum(_length(message.text) for message in prompt.messages)
    return len(prompt) if isinstance(prompt, list) else math.ceil(len(prompt) / LETTERS_PER_TOKEN)


def _headers(account: Account, most: int) -> dict[str, str]:
    fields: dict[str, object] = {}
    if most:
        fields |= {"limit-requests": most, "remaining-requests": max(most - len(account.held), 0)}
    if rate := account.rate:
        used = account.owed() + sum(account.held.values())
        minutes, seconds = divmod(math.ceil(used * 60 / rate), 60)
        fields |= {
            "limit-tokens": rate,
            "remaining-tokens": max(math.floor(rate - used), 0),
            "reset-tokens": f"{minutes}m{seconds}s" if minutes else f"{seconds}s",
        }
    return {f"x-ratelimit-{name}": str(value) for name, value in fields.items()}
