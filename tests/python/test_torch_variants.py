"""The fused and the quantised all-reduce, and DDP's hook."""

import math

import pytest
import torch
import torch._dynamo
import torch.distributed as dist
from ranks import torch_test
from torch.nn.functional import rms_norm
from torch.nn.parallel import DistributedDataParallel

import ringfence
from ringfence._torch import variants
from ringfence._torch.process_group import engine_of

TYPES = (torch.float32, torch.bfloat16, torch.float16)
EPS = 1e-3


def noise(seed, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def assert_same(found, wanted):
    torch.testing.assert_close(found.cpu(), wanted.cpu(), rtol=0, atol=0, equal_nan=True)


def norm_arguments(rank, shape, dtype):
    return [
        noise(rank, *shape).to(dtype),
        noise(100, *shape).to(dtype),
        noise(101, shape[-1]).to(dtype),
    ]


@torch_test(3)
def test_the_norm_matches_float64(rank, size):
    for dtype in TYPES:
        for shape in [(0, 4), (1,), (300, 7), (2, 3, 1025), (5, 8200)]:
            input, residual, weight = norm_arguments(rank, shape, dtype)
            added = sum(noise(peer, *shape).to(dtype).float() for peer in range(size)).to(dtype)
            added += residual
            wanted = rms_norm(added.double(), shape[-1:], weight.double(), EPS)
            norm, new = ringfence.all_reduce_rms_norm(input, residual, weight, EPS)
            assert_same(new, added)
            torch.testing.assert_close(norm, wanted.to(dtype))


@torch_test(2)
def test_the_norm_takes_views_parameters_and_rows_that_are_not_finite(rank, size):
    group = dist.new_group()
    input, residual, weight = norm_arguments(0, (4, 6), torch.float32)
    input[1, 2], input[2, 3], input[3], residual[3] = math.nan, math.inf, 0, 0
    wanted = rms_norm(2 * input + residual, [6], weight, EPS)
    views = [tensor.t().contiguous().t() for tensor in (input, residual)]
    with torch.no_grad():
        norm, _ = ringfence.all_reduce_rms_norm(*views, torch.nn.Parameter(weight), EPS, group)
    torch.testing.assert_close(norm, wanted, equal_nan=True)


def awkward(rank, size, count, dtype):
    """Groups of 64 take turns at being ordinary, zero, huge, subnormal, and partly not finite."""
    groups, limits = noise(rank, count // 320 + 1, 5, 64).double(), torch.finfo(dtype)
    groups[:, 1] = 0
    groups[:, 2] *= limits.max / 8 / size
    groups[:, 3] *= limits.smallest_normal / 2
    groups[:, 4, rank] = math.nan
    groups[:, 4, 10 + rank] = math.inf
    groups[:, 4, 20] = math.inf if rank else -math.inf
    return groups.view(-1)[:count].to(dtype)


def scales(values):
    padded = torch.nn.functional.pad(values.abs().nan_to_num(0, 0), (0, -len(values) % 64))
    return padded.view(-1, 64).amax(1).repeat_interleave(64)[: len(values)]


@torch_test(3)
def test_quantized_sums_keep_their_bound(rank, size):
    for dtype in TYPES:
        for count in (0, 1, 333, 20_011):
            terms = [awkward(peer, size, count, dtype) for peer in range(size)]
            exact, limits = sum(term.double() for term in terms), torch.finfo(dtype)
            bound = sum(scales(term.double()) for term in terms) * (1 / 125 + limits.eps)
            bound += size * limits.smallest_normal * limits.eps * (bound > 0)
            sums, is_finite = terms[rank].clone(), exact.isfinite()
            ringfence.all_reduce_quantized(sums)
            assert ((sums - exact).abs() <= bound)[is_finite].all()
            assert_same(sums[~is_finite].double(), exact[~is_finite])
            lost = terms[rank].clone()
            variants.sum_quantized(engine_of(None), lost, torch.empty_like(lost))
            lost = lost.double()
            dist.all_reduce(lost)
            assert ((sums + lost - exact).abs() <= bound * 0.7)[is_finite].all()
    ringfence.assert_replicas_equal(sums.nan_to_num())

    pairs = torch.ones(70, 2)
    ringfence.all_reduce_quantized(pairs[:, 0])
    assert pairs.tolist() == [[size, 1]] * 70


def fused(group, rows=2, length=6, eps=EPS, **replaced):
    tensors = {"input": torch.ones(rows, length), "residual": torch.ones(rows, length)}
    tensors = tensors | {"weight": torch.ones(length)} | replaced
    ringfence.all_reduce_rms_norm(**tensors, eps=eps, group=group)


def quantized(group, count=12, dtype=torch.float32):
    ringfence.all_reduce_quantized(torch.ones(count, dtype=dtype), group)


def exact(group):
    dist.all_reduce(torch.ones(12), group=group)


@torch_test(3)
def test_mismatches_name_what_differs(rank, size):
    cases = [
        (fused, lambda group: fused(group, 3, 4), r"\(3 x 4 x float32.*\(2 x 6 x float32"),
        (fused, lambda group: fused(group, eps=1e-6), r"epsilon=1e-6.*epsilon=1e-3"),
        (quantized, lambda group: quantized(group, 13), r"quantized\(13 x.*quantized\(12 x"),
        (quantized, lambda group: quantized(group, dtype=torch.float16), r"float16.*float32"),
        (exact, quantized, r"all_reduce_quantized\(12 x.*all_reduce\(12 x"),
        (exact, fused, r"all_reduce_rms_norm\(2 x 6.*all_reduce\(12 x"),
    ]
    for usual, odd, words in cases:
        with pytest.raises(ringfence.Error, match=words) as caught:
            (odd if rank == 1 else usual)(dist.new_group())
        assert (caught.value.kind, list(caught.value.ranks)) == ("mismatch", [1])


@torch_test(2)
def test_a_bad_argument_is_named_on_every_rank(rank, size):
    shared = torch.ones(2, 6)
    cases = [
        (fused, {"weight": torch.ones(3)}, r"weight has the shape \[3\].*\[2, 6\]"),
        (fused, {"weight": torch.ones(6).half()}, "weight is float16, but input is float32"),
        (fused, {"weight": None}, "weight cannot be used"),
        (fused, {"residual": torch.ones(6, 2)}, r"residual has the shape \[6, 2\]"),
        (fused, {"input": shared, "residual": shared}, "input and residual overlap"),
        (fused, {"eps": -1.0}, "epsilon is -1"),
        (fused, {"length": 0}, "weight has 0 elements"),
        (fused, {"input": shared.clone().requires_grad_()}, "input requires a gradient.*no_grad"),
        (quantized, {"dtype": torch.float64}, "takes float32, bfloat16 or float16, not float64"),
        (quantized, {"dtype": torch.complex64}, "complex"),
    ]
    for call, arguments, words in cases:
        group = dist.new_group()
        with pytest.raises(ringfence.ArgumentError, match=words):
            call(group, **(arguments if rank == 0 else {}))


@torch_test(2)
def test_both_calls_compile_into_one_graph(rank, size):
    def layer(values, residual, weight, group):
        norm, residual = ringfence.all_reduce_rms_norm(values * 2, residual, weight, EPS, group)
        ringfence.all_reduce_quantized(norm, group)
        return norm + 1, residual

    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
    for rows, group in [(2, None), (5, dist.new_group())]:
        eager, graphed = (
            form(*norm_arguments(rank, (rows, 70), torch.bfloat16), group)
            for form in (layer, compiled)
        )
        assert_same(torch.stack(graphed), torch.stack(eager))


class Linear(torch.nn.Module):
    """Its gradients are its inputs, and come in another order than DDP first assumes."""

    def __init__(self):
        super().__init__()
        self.weights = torch.nn.ParameterList(torch.zeros(count) for count in (300, 70, 500))

    def forward(self, gradients):
        return sum(self.weights[index] @ gradients[index] for index in (2, 0, 1))


def the_hook_carries_errors_over(rank, size, device="cpu"):
    net = Linear().to(device)
    model = DistributedDataParallel(net, bucket_cap_mb=0.001)
    ringfence.register_quantized_hook(model)

    def gradients_of(rank, scale=1.0):
        return [scale * noise(rank + 9 * len(w), len(w)).to(device) for w in net.weights]

    def step(gradients):
        net.zero_grad()
        model(gradients).backward()
        return torch.cat([weight.grad for weight in net.weights])

    mean = sum(torch.cat(gradients_of(peer)) for peer in range(size)) / size
    first = step(gradients_of(rank))
    assert 1e-3 < (first - mean).abs().max() < 0.05
    # DDP regroups its buckets now. A step of zeros hands out what the first one lost.
    assert (first + step(gradients_of(rank, 0.0)) - mean).abs().max() < 1e-3
    assert (sum(step(gradients_of(rank)) for _ in range(30)) / 30 - mean).abs().max() < 2e-3

    # Under loss scaling such a step is skipped, and its errors must not reach the next.
    overflowed = gradients_of(rank, 1e6)
    overflowed[1][0] = math.inf if rank == 1 else 0
    assert step(overflowed).isinf().sum() == 1
    assert (step(gradients_of(rank)) - mean).abs().max() < 0.05
    ringfence.assert_replicas_equal([weight.grad for weight in net.weights])


@torch_test(3)
def test_the_hook_carries_errors_over(rank, size):
    the_hook_carries_errors_over(rank, size)
    with pytest.raises(ringfence.ArgumentError, match="not a Linear"):
        ringfence.register_quantized_hook(Linear())

    table = torch.nn.Embedding(4, 2, sparse=True)
    model = DistributedDataParallel(table)
    ringfence.register_quantized_hook(model)
    model(torch.tensor([rank])).sum().backward()
    assert_same(table.weight.grad.to_dense()[:, 0], torch.tensor([1, 1, 1, 0]) / 3)
