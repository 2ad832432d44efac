"""`shares.py [FOLDER] [ROUNDS]` serves a model's shape on the CPU, and prints its shares of the machine's ceilings.

A virtual machine's memory bandwidth drifts, so each round measures the ceilings between its two workloads, and the
shares are medians over the rounds.
"""

import json
import statistics
import subprocess
import sys
from pathlib import Path
from typing import Any

from heddle.api.testing import RunningServer
from heddle.core.backends.cpu.form import FEATURES
from heddle.core.config import GROUP_BITS, cpu_bits
from heddle.core.models.hf_config import read_model_config
from heddle.perf.hardware import ceiling, instruction_sets, model_work
from heddle.perf.loadgen.workloads import WORKLOADS

CEILING_SECONDS = 4
CACHE_MEMORY = "512MiB"  # small enough that the first round fills it


def bench(url: str, workload: str, seed: int) -> dict[str, Any]:
    command = [sys.executable, "-P", "-m", "heddle.api", "bench", url, "--token-ids", "--json", "--no-stream"]
    run = subprocess.run([*command, f"--workload={workload}", f"--seed={seed}"], stdout=subprocess.PIPE, check=True)
    result = json.loads(run.stdout)
    assert result["status"] == "ok", result
    return result


def kernel_instructions() -> str:
    """The widest instruction set that the kernels may use, which Numba's variables can restrict."""
    allowed = {feature[1:] for feature in FEATURES.split(",") if feature.startswith("+")}
    return next(name for name, isa in instruction_sets.INSTRUCTION_SETS.items() if allowed.issuperset(isa.features))


def main(folder: Path, rounds: int) -> None:
    server = RunningServer(folder, "--random-weights", "--draft=off", f"--cache-memory={CACHE_MEMORY}")
    try:
        config = read_model_config(folder)
        solo = WORKLOADS["solo"]
        mean_context = solo.prompt_tokens[0] + solo.new_tokens[0] // 2
        work = model_work.of_config(config, WORKLOADS["prefill"].prompt_tokens[0], mean_context)
        token_bytes = work.decode_bytes(cpu_bits(config, None) + GROUP_BITS)
        print(
            f"{work.prefill_operations / 1e6:,.0f} MOP for each prompt token, {token_bytes / 1e6:,.0f} MB for a new one"
        )
        bench(server.url, "prefill", seed=1)  # memory is slow when it is first touched
        prefill_shares, solo_shares = [], []
        for seed in range(2, 2 + rounds):
            prefill_speed = bench(server.url, "prefill", seed)["tokens_per_second"]
            limits = ceiling.measure(kernel_instructions(), None, CEILING_SECONDS, work)
            solo_speed = bench(server.url, "solo", seed)["tokens_per_second"]
            prefill_shares.append(prefill_speed / limits.batched["int16"])
            solo_shares.append(solo_speed * token_bytes / limits.median_bytes_per_second)
            print(
                f"prefill {prefill_speed:,.0f} tokens/s, {prefill_shares[-1]:.0%} of "
                f"{limits.operations_per_second['int16'] / 1e9:,.0f} GOP/s; solo {solo_speed:.1f} tokens/s, "
                f"{solo_shares[-1]:.0%} of {limits.median_bytes_per_second / 1e9:.1f} GB/s",
                flush=True,
            )
    finally:
        server.stop()
    print(f"{limits.processor}, {limits.threads} cores, {limits.instructions}")
    print(f"Prefill reaches {statistics.median(prefill_shares):.0%} of the arithmetic ceiling.")
    print(f"One user reaches {statistics.median(solo_shares):.0%} of the memory bandwidth.")


if __name__ == "__main__":
    shape = Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).with_name("qwen3.5-0.8b")
    main(shape, rounds=int(sys.argv[2]) if len(sys.argv) > 2 else 5)
