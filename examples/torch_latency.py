"""Times all-reduce through torch.distributed on ringfence, on gloo and on a backend that does
nothing, and then the creation of a group.

    torchrun --nproc-per-node 2 examples/torch_latency.py

The backends take turns. Each figure is the median over rounds of the slowest rank's mean.
"""

import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

SIZES = (8, 1 << 10, 16 << 10, 256 << 10, 4 << 20, 64 << 20)
ROUNDS = 7
ROUND_SECONDS = 0.05


class Nothing(dist.ProcessGroup):  # type: ignore[misc]
    """Leaves only the cost of PyTorch's own wrapper."""

    def allreduce(self, tensors: Any, opts: Any) -> None:
        return None


def slowest_mean(action: Callable[[], object], repeats: int) -> float:
    dist.barrier()
    began = time.perf_counter()
    for _ in range(repeats):
        action()
    seconds = torch.tensor((time.perf_counter() - began) / repeats, dtype=torch.float64)
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    return float(seconds)


def medians(actions: list[Callable[[], object]]) -> list[float]:
    repeats = [1 + int(ROUND_SECONDS / slowest_mean(action, 3)) for action in actions]
    rounds = [list(map(slowest_mean, actions, repeats)) for _ in range(ROUNDS)]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def report(line: str) -> None:
    if dist.get_rank() == 0:
        print(line, flush=True)


def main() -> None:
    dist.init_process_group("ringfence")
    nothing = Nothing(dist.get_rank(), dist.get_world_size())
    groups = [dist.group.WORLD, dist.new_group(backend="gloo"), nothing]

    report(f"{'bytes':>10} {'ringfence us':>13} {'gloo us':>10} {'nothing us':>11} {'speed-up':>9}")
    for size in SIZES:
        data = torch.zeros(size // 4)
        times = medians([partial(dist.all_reduce, data, group=group) for group in groups])
        ours, gloo, floor = (seconds * 1e6 for seconds in times)
        report(f"{size:10} {ours:13.2f} {gloo:10.1f} {floor:11.2f} {gloo / ours:9.1f}")

    for backend in ("ringfence", "gloo"):
        times = [slowest_mean(partial(dist.new_group, backend=backend), 1) for _ in range(ROUNDS)]
        report(f"new_group on {backend}: {statistics.median(times) * 1e3:.2f} ms")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
