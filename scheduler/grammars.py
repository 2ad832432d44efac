"""Holds a task back until its grammar is compiled, on a thread, so that no step waits for that."""

import functools
import traceback
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from msgspec.structs import replace

from heddle.core.config import WorkerConfig
from heddle.core.plan import Grammar
from heddle.core.sampling.grammar import CompiledGrammar, TokenTable
from heddle.scheduler.messages import Cancel, Command, Task, Update

REMEMBERED = 64  # compiled grammars, beside those that live tasks hold


class GrammarGate:
    def __init__(self, worker_config: WorkerConfig, wake: Callable[[], None]) -> None:
        """`wake` is called, from any thread, when `sift` has something new."""
        self._worker_config, self._wake, self._thread = worker_config, wake, ThreadPoolExecutor(1, "grammars")
        self._held: dict[int, tuple[Task, Future[CompiledGrammar]]] = {}
        self._compiling = functools.lru_cache(REMEMBERED)(self._begin)
        self._lexicon = functools.cache(self._read_lexicon)

    def sift(self, orders: list[Command]) -> tuple[list[Command], list[Update]]:
        """The orders that the scheduler can have now, and the end of each task whose grammar failed."""
        passed: list[Command] = []
        failed = []
        for order in orders:
            if isinstance(order, Task) and order.sampling.grammar:
                self._held[order.id] = order, self._compiling(order.sampling.grammar)
            elif isinstance(order, Cancel) and order.id in self._held:
                del self._held[order.id]
            else:
                passed.append(order)
        for task, future in [entry for entry in self._held.values() if entry[1].done()]:
            del self._held[task.id]
            if error := future.exception():
                traceback.print_exception(error, limit=0)
                failed.append(Update(task.id, [], [], 0, 0, "broken"))
            else:
                passed.append(replace(task, sampling=replace(task.sampling, compiled=future.result())))
        return passed, failed

    def _begin(self, grammar: Grammar) -> Future[CompiledGrammar]:
        future = self._thread.submit(lambda: self._lexicon(grammar.spelled).compile(grammar.lark))
        future.add_done_callback(lambda _: self._wake())
        return future

    def _read_lexicon(self, spelled: frozenset[int]) -> TokenTable:
        from heddle.core.tokenization.tokenizer import (
            Tokenizer,  # slow to import, and many engines never meet a grammar
        )

        return TokenTable.of(Tokenizer(Path(self._worker_config.folder)), self._worker_config.tokenizer_size, spelled)
