"""On a server's PYTHONPATH, this makes its engine slow, so that tests can interrupt it, and gives it two faults."""

import os
import sys
import threading
import time
from pathlib import Path

if "heddle.scheduler.worker" in sys.orig_argv:
    from heddle.scheduler.scheduler import Scheduler

    if Path("refuse to start").exists():
        os._exit(7)
    plan = Scheduler.plan

    def sabotaged(self):
        chunks = plan(self)
        seeds = {chunk.new_sequence.sampling.seed for chunk in chunks if chunk.new_sequence}
        if 666 in seeds:
            os.abort()
        if 555 in seeds and not Path("has hung").exists():
            Path("has hung").touch()
            threading.Event().wait()
        time.sleep(0.01 * bool(chunks))
        return chunks

    Scheduler.plan = sabotaged
