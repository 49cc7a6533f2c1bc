"""Streams, the caching allocator, graphs and messages on CUDA tensors."""

import json
import os
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from ranks import on_torch
from test_torch_variants import (
    EPS,
    TYPES,
    assert_same,
    awkward,
    norm_arguments,
    the_hook_carries_errors_over,
)
from torch.fx.experimental.proxy_tensor import make_fx

import ringfence

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
COUNT = 1 << 20


def filled(value, count=COUNT):
    return torch.full((count,), float(value), device="cuda")


def holds(tensor, value):
    return bool((tensor == value).all())


def stall_the_current_stream():
    torch.cuda._sleep(50_000_000)


def calls_follow_the_work_before_them(rank, size):
    for async_op in (False, True):
        for stream in (torch.cuda.default_stream(), torch.cuda.Stream()):
            with torch.cuda.stream(stream):
                values = filled(0)
                stall_the_current_stream()
                values += 1
                work = dist.all_reduce(values, async_op=async_op)
                if async_op:
                    work.wait()
                assert holds(values * 2, 2 * size)


def dropped_memory_is_not_reused_early(rank, size):
    gathered = filled(0, size * COUNT)
    dist.barrier()
    time.sleep(0.3 * rank)
    dist.all_gather(list(gathered.chunk(size)), filled(5), async_op=True)
    scribbles = [filled(-1) for _ in range(8)]
    dist.barrier()
    assert holds(gathered, 5) and holds(scribbles[0], -1)


def futures_order_their_users(rank, size):
    values = filled(1)
    time.sleep(0.1 * rank)
    future = dist.all_reduce(values, async_op=True).get_future()
    assert holds(future.then(lambda done: done.value()[0] * 2).wait(), 2 * size)


def futures_taken_in_backward_order_their_users(rank, size):
    values, futures = filled(1), []
    weight = filled(1, 1).requires_grad_()
    weight.register_hook(
        lambda _: futures.append(dist.all_reduce(values, async_op=True).get_future())
    )
    time.sleep(0.1 * rank)
    weight.sum().backward()
    assert holds(futures[0].wait()[0] * 2, 2 * size)


def strided_tensors_and_device_factors(rank, size):
    for async_op in (False, True):
        pairs = filled(1).view(-1, 2)
        op = dist._make_nccl_premul_sum(filled(3, 1))
        work = dist.all_reduce(pairs[:, 0], op, async_op=async_op)
        if async_op:
            work.wait()
        assert holds(pairs[:, 0], 3 * size) and holds(pairs[:, 1], 1)


def graphs_replay(rank, size):
    values, graph = filled(1), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        dist.all_reduce(values)
        dist.all_reduce(values, async_op=True).wait()
    for start in (1, 2, 3):
        values.fill_(start)
        graph.replay()
        assert holds(values, start * size * size)


def messages_in_any_order(rank, size):
    peer, sent = 1 - rank, filled(rank)
    for step in (1, -1):
        received = filled(-1)
        batch = [dist.P2POp(dist.isend, sent, peer), dist.P2POp(dist.irecv, received, peer)]
        for work in dist.batch_isend_irecv(batch[::step]):
            work.wait()
        assert holds(received, peer)
    for tag in (0, 9):
        received = filled(-1)
        send = dist.isend(sent, peer, tag=tag)
        assert dist.recv(received, tag=tag) == peer
        send.wait()
        assert holds(received, peer)


def mixed_devices_are_refused(rank, size):
    group = dist.new_group()
    with pytest.raises(ringfence.ArgumentError, match=r"output\[1\] is on the CPU"):
        dist.all_gather([filled(0, 3), torch.zeros(3)], filled(1, 3), group)


def a_wait_that_runs_out_can_be_repeated(rank, size):
    values = filled(1)
    dist.barrier()
    time.sleep(0.3 * rank)
    work = dist.all_reduce(values, async_op=True)
    if rank == 0:
        with pytest.raises(ringfence.Error, match="not done after"):
            work.wait(timedelta(milliseconds=20))
    assert work.wait(timedelta(seconds=20)) and holds(values, size)


def pytorchs_tools_see_calls(rank, size):
    def doubled(values):
        values = values + 1
        dist.all_reduce(values)
        return values

    assert holds(make_fx(doubled)(filled(0))(filled(1)), 2 * size)
    opts = dist.AllreduceOptions()
    opts.asyncOp = False
    assert holds(dist.group.WORLD.allreduce([filled(1)], opts).get_future().wait()[0], size)
    dist.barrier()
    calls = json.loads(torch._C._distributed_c10d._dump_fr_trace_json(backend="ringfence"))[
        "entries"
    ]
    assert (calls[-2]["input_sizes"], calls[-2]["state"]) == ([[COUNT]], "completed")


def groups_of_every_kind_take_cuda_tensors(rank, size):
    device = torch.device("cuda", torch.cuda.current_device())
    bound = dist.new_group(device_id=device)
    assert bound.bound_device_id == device
    groups = [bound, dist.new_group(backend="cpu:gloo,cuda:ringfence")]
    dist.group.WORLD.bound_device_id = device
    groups.append(dist.split_group(split_ranks=[list(range(size))]))
    os.environ["RINGFENCE_REPLACE"] = "gloo"
    groups.append(dist.new_group(backend="gloo"))
    for group in groups:
        assert type(group._get_backend(device)).__module__.startswith("ringfence")
        for values in (filled(1), torch.ones(1)):
            dist.all_reduce(values, group=group)
            assert holds(values, size)
        dist.barrier(group)
    if rank == 0 and torch.__version__ >= "2.14":
        dist.all_reduce(filled(1), group=dist.shrink_group([1], bound))


def fused_and_quantized_sums_have_the_cpus_bits(rank, size):
    def both(input, residual, weight, terms):
        ringfence.all_reduce_quantized(terms)
        return *ringfence.all_reduce_rms_norm(input, residual, weight, EPS), terms

    for dtype in TYPES:
        arguments = [*norm_arguments(rank, (5, 4099), dtype), awkward(rank, size, 20_011, dtype)]
        on_gpu, graph = [tensor.cuda() for tensor in arguments], torch.cuda.CUDAGraph()
        eager = both(*(tensor.clone() for tensor in on_gpu))
        with torch.cuda.graph(graph):
            replayed = both(*on_gpu)
        graph.replay()
        for wanted, *found in zip(both(*arguments), eager, replayed, strict=True):
            for tensor in found:
                assert_same(tensor, wanted)

    on_gpu = [tensor.cuda() for tensor in norm_arguments(rank, (2, 6), torch.float32)]
    with pytest.raises(ringfence.Error, match=r"epsilon=2e0\)"):
        group = dist.new_group()
        ringfence.all_reduce_rms_norm(*on_gpu, 1.0 + rank, group)
        # The first rank to make the call has only enqueued it.
        dist.barrier(group)


def all_checks(rank, size):
    calls_follow_the_work_before_them(rank, size)
    dropped_memory_is_not_reused_early(rank, size)
    futures_order_their_users(rank, size)
    futures_taken_in_backward_order_their_users(rank, size)
    strided_tensors_and_device_factors(rank, size)
    graphs_replay(rank, size)
    messages_in_any_order(rank, size)
    mixed_devices_are_refused(rank, size)
    a_wait_that_runs_out_can_be_repeated(rank, size)
    groups_of_every_kind_take_cuda_tensors(rank, size)
    pytorchs_tools_see_calls(rank, size)
    fused_and_quantized_sums_have_the_cpus_bits(rank, size)
    the_hook_carries_errors_over(rank, size, "cuda")


def test_cuda_tensors():
    """One test, as starting ranks on a GPU takes far longer than the checks."""
    on_torch(2, all_checks, "cuda")
