"""The same steps of a workload on one rank of one thread, and on two: python -m benchmarks.ranks"""

import argparse
import json
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks import workloads
from benchmarks.results import ENVIRONMENT, Result


def measure(ranks: int, workload: workloads.Workload, prompts: int, steps: int) -> Result:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launch = f"-m torch.distributed.run --nproc-per-node={ranks} --master-addr=127.0.0.1 --master-port={port}"
    with tempfile.TemporaryDirectory() as folder:
        data = Path(folder, "sums.jsonl")
        rows = workloads.questions(workload, steps * prompts // workload.prompts + 1, None, None)
        data.write_text("\n".join(json.dumps({"prompt": row}) for row in rows))
        settings = {"model": workload.model, "data": data, "reward": f"{workloads.__file__}:hash_reward"}
        settings |= {"steps": steps, "prompts-per-step": prompts, "max-new-tokens": workload.new_tokens}
        settings |= {"lr": workloads.LEARNING_RATE, "device": "cpu", "output": f"{folder}/run"}
        flags = (f"--{name}={value}" for name, value in settings.items())
        command = [sys.executable, *launch.split(), "-m", "twogrpo", "train", *flags]
        environment = os.environ | ENVIRONMENT | {"OMP_NUM_THREADS": "1"}
        subprocess.run(command, env=environment, check=True, stdout=subprocess.DEVNULL)
        return Result(list(map(json.loads, Path(folder, "run/metrics.jsonl").read_text().splitlines())), 0, 0, None)


def main() -> None:
    workload, parser = workloads.WORKLOADS["short"], argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompts", type=int, default=workload.prompts, help="in a step, over all ranks")
    parser.add_argument("--steps", type=int, default=3, help="the first is not timed")
    options, rates = parser.parse_args(), []
    for ranks in (1, 2):
        result = measure(ranks, workload, options.prompts, options.steps)
        rates.append(result.mean("completion_tokens") / result.mean("seconds"))
        print(
            f"{ranks} x 1 thread: sampling {result.mean('sample_seconds'):.1f} s, learning "
            f"{result.mean('learn_seconds'):.1f} s, {rates[-1]:,.0f} completion tokens/s over whole steps",
            flush=True,
        )
    print(f"Two ranks have {rates[1] / rates[0]:.2f} times the throughput of one.")


if __name__ == "__main__":
    main()
