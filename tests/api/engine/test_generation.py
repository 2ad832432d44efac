"""A generation over an engine that the test plays."""

import asyncio

import pytest

from heddle.api.engine.generation import Generation
from heddle.api.engine.metrics import Meter, Stopwatch
from heddle.api.engine.types import Job, Options
from heddle.api.errors import ApiError
from heddle.api.inputs.tokenize import Encoded
from heddle.api.outputs.processor import Choice
from heddle.core.plan import SamplingParams, Score
from heddle.core.tokenization.tokenizer import Tokenizer
from heddle.scheduler.messages import Task, Update


class Engine:
    def submit(self, tasks):
        self.listeners = {task.id: listener for task, listener in tasks}

    def cancel(self, ids):
        for task_id in ids:
            self.listeners.pop(task_id, None)

    def tell(self, task_id, tokens, logprobs, finish):
        self.listeners[task_id](Update(task_id, tokens, [Score(value, []) for value in logprobs], 0, 0, finish))


@pytest.fixture
def pair(heddle_toy):
    """Two choices that echo and score the prompt "ab"."""
    tokenizer, engine, work = Tokenizer(heddle_toy), Engine(), []
    prompt, job = Encoded(tokenizer.encode("ab"), "ab", [0, 1]), Job(["ab"], echo=True, logprobs=0)
    for number in range(2):
        task = Task(
            id=number,
            tokens=b"",
            prompt_length=2,
            max_tokens=1,
            logprobs_from=1,
            sampling=SamplingParams(choice=number),
        )
        work.append((task, Choice(number, prompt, job, Options(), tokenizer, work[0][1] if work else None)))
    return engine, Generation(engine, work, 2, 2, Stopwatch(Meter(), 0))


def test_a_choice_that_overtakes_the_first_waits_for_the_prompts_scores(pair):
    engine, generation = pair
    engine.tell(1, [0], [-3], "length")
    engine.tell(0, [1], [-1, -2], "length")
    found = [
        (choice.text, [token.logprob for token in choice.logprobs_from]) for choice in asyncio.run(generation.fold())
    ]
    assert found == [('ab"', [None, -1, -2]), ("ab!", [None, -1, -3])]


def test_a_token_that_cannot_be_decoded_fails_only_its_own_request(pair):
    engine, generation = pair
    engine.tell(0, [-1], [-1, -2], None)
    assert engine.listeners == {}
    with pytest.raises(ApiError, match="could not be turned into text"):
        asyncio.run(generation.fold())
