"""Holds back a task with structured output until a thread has compiled its grammar, so that no step waits for that."""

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

CACHED_GRAMMARS = 64  # compiled ones, beside those that live tasks hold


class GrammarGate:
    def __init__(self, worker_config: WorkerConfig, wake: Callable[[], None]) -> None:
        """`wake` is called, from any thread, when a grammar has been compiled."""
        self._worker_config = worker_config
        self._wake = wake
        self._thread = ThreadPoolExecutor(1, "grammars")
        self._held: dict[int, tuple[Task, Future[CompiledGrammar]]] = {}
        self._compilation = functools.lru_cache(CACHED_GRAMMARS)(self._start_compiling)
        self._token_table = functools.cache(self._read_token_table)

    def filter(self, commands: list[Command]) -> tuple[list[Command], list[Update]]:
        """The commands that the scheduler can have now, and the last update of each task whose grammar failed."""
        passed: list[Command] = []
        for command in commands:
            if isinstance(command, Task) and command.sampling.grammar:
                self._held[command.id] = command, self._compilation(command.sampling.grammar)
            elif isinstance(command, Cancel) and command.id in self._held:
                del self._held[command.id]
            else:
                passed.append(command)
        compiled, failed = self._release_finished()
        return [*passed, *compiled], failed

    def _release_finished(self) -> tuple[list[Task], list[Update]]:
        compiled = []
        failed = []
        for task, future in list(self._held.values()):
            if not future.done():
                continue
            del self._held[task.id]
            if error := future.exception():
                traceback.print_exception(error, limit=0)
                failed.append(Update(task.id, [], [], 0, 0, "broken"))
            else:
                compiled.append(replace(task, sampling=replace(task.sampling, compiled=future.result())))
        return compiled, failed

    def _start_compiling(self, grammar: Grammar) -> Future[CompiledGrammar]:
        future = self._thread.submit(lambda: self._token_table(grammar.spelled).compile(grammar.lark))
        future.add_done_callback(lambda _: self._wake())
        return future

    def _read_token_table(self, spelled: frozenset[int]) -> TokenTable:
        # The tokenizer is slow to import, and many workers never meet a grammar.
        from heddle.core.tokenization.tokenizer import Tokenizer

        tokenizer = Tokenizer(Path(self._worker_config.folder))
        return TokenTable.of(tokenizer, self._worker_config.tokenizer_size, spelled)
