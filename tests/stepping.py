"""An engine that a test steps by hand."""

from array import array

from heddle.core.plan import SamplingParams
from heddle.scheduler.messages import Task
from heddle.scheduler.scheduler import Scheduler
from heddle.scheduler.worker import advance

HOW = dict(temperature=0.9, top_p=0.9, repetition_penalty=1.2, frequency_penalty=0.3, min_tokens=20, logprobs=3)


class Engine:
    def __init__(self, runner, pages=160, slots=4, budget=512, ahead=False, speculative=False):
        self.runner, self.scheduler, self.ahead = runner, Scheduler(pages, slots, budget, None, speculative), ahead
        self.plans, self.tokens, self.scores, self.cached = [], {}, {}, {}
        self.collect = runner.collect

    def launch(self, plan):
        self.plans.append(plan)
        self.runner.launch(plan)

    def add(self, task_id, prompt, new=1, logprobs_from=None, scope=b"", caller="", **how):
        sampling = SamplingParams(seed=task_id, **HOW | how)
        self.tokens[task_id], self.scores[task_id] = [], []
        fields = dict(
            prompt_length=len(prompt), max_tokens=new, logprobs_from=logprobs_from or len(prompt), scope=scope
        )
        self.scheduler.add(
            Task(id=task_id, tokens=array("i", prompt).tobytes(), sampling=sampling, caller=caller, **fields)
        )
        return self

    def run(self, steps=10**6):
        busy = True
        while steps and busy:
            steps -= 1
            updates, busy = advance(self.scheduler, self, self.ahead)
            for update in updates:
                self.tokens[update.id] += update.tokens
                self.scores[update.id] += update.scores
                self.cached[update.id] = update.cached
        return self

    def answer(self, task_id):
        return self.tokens[task_id], self.scores[task_id]

    @property
    def chunks(self):
        return [chunk for plan in self.plans for chunk in plan]
