"""How much of a slow input source the overlapped executor hides behind compute.

    python benchmarks/overlap.py [--width N] [--repeats N] [--device cuda]

The source sleeps before each micro-batch, as one that waits for a disk or a network does, for a
multiple of the time that a micro-batch takes to compute. With perfect overlap a run takes the
longer of the two, where the plain loop takes their sum.
"""

import argparse
import copy
import statistics
import time

import torch

from parity.models.overlapped_io import Config
from parity.models.overlapped_io.executor import Executor
from parity.models.overlapped_io.model import Network
from parity.models.overlapped_io.overlapped import OverlappedExecutor


def slow(batches, delay):
    for batch in batches:
        time.sleep(delay)
        yield batch


def timed(kind, network, batches, delay):
    """Seconds for one run, and its losses. Building the executor and its trace is included."""
    executor = kind(copy.deepcopy(network), network.config)
    start = time.perf_counter()
    losses = executor.stream(slow(batches, delay))["loss"]
    return time.perf_counter() - start, losses


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--width", type=int, default=512)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()

    torch.manual_seed(0)
    torch.set_num_threads(1)
    config = Config(width=options.width, pairs=4, device_iterations=10, gradient_accumulation=4)
    network = Network(config).to(options.device)
    batches = [
        (tuple(torch.randn(2, 64, config.width)), torch.randint(config.width, (64,)))
        for _ in range(config.micro_batches)
    ]
    compute = min(timed(Executor, network, batches, 0)[0] for _ in range(3)) / len(batches)
    print(f"{len(batches)} micro-batches of {compute * 1e3:.1f} ms; medians of {options.repeats}")
    print("| Source delay / compute | Plain | Overlapped | Speed-up | Ideal |")
    print("|---|---|---|---|---|")
    for ratio in (0, 0.5, 1, 2):
        plain, overlapped = [], []
        for _ in range(options.repeats):
            seconds, expected = timed(Executor, network, batches, ratio * compute)
            plain.append(seconds)
            seconds, losses = timed(OverlappedExecutor, network, batches, ratio * compute)
            overlapped.append(seconds)
            torch.testing.assert_close(losses, expected, rtol=0, atol=0)
        before, after = statistics.median(plain), statistics.median(overlapped)
        print(
            f"| {ratio} | {before * 1e3:.0f} ms | {after * 1e3:.0f} ms | {before / after:.2f} "
            f"| {(1 + ratio) / max(1, ratio):.2f} |"
        )


if __name__ == "__main__":
    main()
