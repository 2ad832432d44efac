"""On a server's PYTHONPATH, this slows its worker down, so that tests can interrupt it, and gives it faults."""

import os
import sys
import threading
import time
from pathlib import Path

CRASHING_SEED = 666
HANGING_SEED = 555  # only the first time

if "heddle.scheduler.worker" in sys.orig_argv:
    from heddle.scheduler.scheduler import Scheduler

    if Path("refuse to start").exists():
        os._exit(7)
    plan = Scheduler.plan

    def sabotaged(self):
        chunks = plan(self)
        seeds = {chunk.new_sequence.sampling.seed for chunk in chunks if chunk.new_sequence}
        if CRASHING_SEED in seeds:
            os.abort()
        if HANGING_SEED in seeds and not Path("has hung").exists():
            Path("has hung").touch()
            threading.Event().wait()
        if chunks:
            time.sleep(0.01)
        return chunks

    Scheduler.plan = sabotaged
