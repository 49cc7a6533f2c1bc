"""One rank's part in timing the fused all-reduce beside a sum, an add and a norm.

    torchrun --nproc-per-node 2 -m benches.fused_rank cpu|cuda

It prints, for each shape of bf16 values, the median microseconds of each form.
"""

import sys
import time
from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import rms_norm

import ringfence

ROWS, LENGTHS = (1, 4, 16, 64, 256), (4096, 8192)
EPS, ROUNDS = 1e-6, 7
# One token of a model with 32 layers.
CALLS_IN_A_GRAPH, REPLAYS = 64, 5

Form = Callable[[Tensor, Tensor, Tensor, float], object]


def add_and_norm(summed: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
    return rms_norm(residual.add_(summed), weight.shape, weight, eps)


def after_a_sum(epilogue: Form, group: dist.ProcessGroup | None = None) -> Form:
    def form(part: Tensor, residual: Tensor, weight: Tensor, eps: float) -> object:
        dist.all_reduce(part, group=group)
        return epilogue(part, residual, weight, eps)

    return form


def seconds_on_the_cpu(form: Form, rows: int, length: int) -> float:
    """Each call gets a freshly written input, as after a matrix product. That is not timed."""
    source, part, residual = torch.randn(3, rows, length).bfloat16()
    weight, calls, took = torch.ones(length).bfloat16(), max(8, 256 // rows), 0.0
    dist.barrier()
    for _ in range(calls):
        part.copy_(source)
        began = time.perf_counter()
        form(part, residual, weight, EPS)
        took += time.perf_counter() - began
    return took / calls


def captured(form: Form, part: Tensor, residual: Tensor, weight: Tensor) -> torch.cuda.CUDAGraph:
    graph = torch.cuda.CUDAGraph()
    # NCCL connects at its first call, which a graph cannot capture.
    form(part, residual, weight, EPS)
    with torch.cuda.graph(graph):
        for _ in range(CALLS_IN_A_GRAPH):
            form(part, residual, weight, EPS)
    return graph


def seconds_in_a_graph(graph: torch.cuda.CUDAGraph) -> float:
    # The first replay loads the graph, and leaves the ranks in step.
    graph.replay()
    torch.cuda.synchronize()
    began = time.perf_counter()
    for _ in range(REPLAYS):
        graph.replay()
    torch.cuda.synchronize()
    return (time.perf_counter() - began) / CALLS_IN_A_GRAPH / REPLAYS


def rounds(device: str, forms: list[Form], rows: int, length: int) -> list[list[float]]:
    if device == "cuda":
        # Zeros stay finite however often they are summed.
        part, residual = torch.zeros(2, rows, length, dtype=torch.bfloat16, device=device)
        tensors = part, residual, part.new_ones(length)
        timers = [partial(seconds_in_a_graph, captured(form, *tensors)) for form in forms]
    else:
        timers = [partial(seconds_on_the_cpu, form, rows, length) for form in forms]
    return [[timer() for timer in timers] for _ in range(ROUNDS)]


@torch.inference_mode()  # type: ignore[untyped-decorator]
def main() -> None:
    dist.init_process_group("ringfence")
    device = sys.argv[1]
    if device == "cuda":
        peer = after_a_sum(add_and_norm, dist.new_group(backend="nccl"))
    else:
        peer = after_a_sum(torch.compile(add_and_norm, dynamic=True))
    forms = [ringfence.all_reduce_rms_norm, after_a_sum(add_and_norm), peer]
    for length in LENGTHS:
        for rows in ROWS:
            slowest = torch.tensor(rounds(device, forms, rows, length)) * 1e6
            dist.all_reduce(slowest, dist.ReduceOp.MAX)
            if dist.get_rank() == 0:
                print(f"{rows} x {length}:", *slowest.median(0).values.tolist())
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
