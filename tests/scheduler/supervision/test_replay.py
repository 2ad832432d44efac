from array import array

from heddle.core.plan import SamplingParams, Score
from heddle.scheduler.messages import Task, Update
from heddle.scheduler.supervision.replay import ReplayLog


def backlog_of(count, heard, logprobs_from=3):
    backlog, tokens = ReplayLog(), array("i", [1, 2, 3]).tobytes()
    for task_id in range(count):
        task = Task(
            id=task_id,
            tokens=tokens,
            prompt_length=3,
            max_tokens=9,
            logprobs_from=logprobs_from,
            sampling=SamplingParams(),
        )
        backlog.add(task, heard.append)
    return backlog


def advance(backlog, task_id, tokens=(7,), scores=0):
    backlog.deliver(Update(task_id, list(tokens), [Score(0, [])] * scores, 0, 0, None))


def test_a_task_carries_on_from_its_tokens_and_scores():
    backlog = backlog_of(2, [], logprobs_from=1)
    backlog.due()
    advance(backlog, 0, [7, 8], scores=4)
    advance(backlog, 1, [], scores=1)
    backlog.after_crash(slots=2)
    assert [(array("i", task.tokens).tolist(), task.logprobs_from) for task in backlog.due()] == [
        ([1, 2, 3, 7, 8], 5),
        ([1, 2, 3], 2),
    ]


def test_only_the_task_that_crashes_each_engine_is_given_up():
    backlog, crashes = backlog_of(6, heard := []), 0
    while len(backlog) == 6:
        while 3 not in (ids := [task.id for task in backlog.due()]):
            for task_id in ids:
                advance(backlog, task_id)
        backlog.after_crash(slots=6)
        crashes += 1
    assert [(update.id, update.finish) for update in heard if update.finish] == [(3, "fatal")]
    assert crashes == 6


def test_crashes_give_up_no_task_that_advances_or_only_waits():
    backlog = backlog_of(2, [])
    for _ in range(20):
        assert [task.id for task in backlog.due()] == [0, 1]
        advance(backlog, 0)
        backlog.after_crash(slots=1)


def test_a_task_behind_another_callers_crowd_can_be_blamed():
    backlog = backlog_of(5, [])
    backlog.add(
        Task(id=5, tokens=b"", prompt_length=0, max_tokens=1, logprobs_from=0, sampling=SamplingParams(), caller="b"),
        print,
    )
    for _ in range(2):
        backlog.due()
        advance(backlog, 0)
        backlog.after_crash(slots=1)
    assert [task.id for task in backlog.due()] == [5]


def test_a_paused_task_is_sent_again_only_after_the_engines_last_word_and_with_all_its_tokens():
    backlog = backlog_of(1, heard := [])
    backlog.due()
    assert backlog.pause(0)
    backlog.resume(0)
    assert (backlog.due(), backlog.pause(0)) == ([], False)
    advance(backlog, 0)
    backlog.deliver(Update(0, [], [], 0, 0, "paused"))
    backlog.after_crash(slots=1)
    assert (backlog.due(), backlog.paused, backlog.count_of("")) == ([], 1, 1)
    backlog.resume(0)
    assert [array("i", task.tokens).tolist() for task in backlog.due()] == [[1, 2, 3, 7]]
    assert [update.finish for update in heard] == [None]
