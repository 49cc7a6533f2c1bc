"""The fused and the quantised all-reduce, as functions and as PyTorch operators.

A call goes through its operator only when something must see it there, since the dispatcher costs
as much as a small collective. Each operator names its group, and is empty for the default one.
"""

from typing import Any, NoReturn, TypeAlias

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C import _distributed_c10d as c10d
from torch.autograd import profiler

from ringfence._torch import NAME, dynamo
from ringfence._torch.engine import Engine
from ringfence._torch.options import ASYNCHRONOUS, BLOCKING
from ringfence._torch.process_group import engine_of
from ringfence._torch.tensors import PLAIN, is_in_a_mode
from ringfence._torch.work import Work

Group: TypeAlias = dist.ProcessGroup | None


def all_reduce_rms_norm(
    input: Tensor, residual: Tensor, weight: Tensor, eps: float, group: Group
) -> tuple[Tensor, Tensor]:
    if torch.is_grad_enabled():
        for name, tensor in (("input", input), ("residual", residual), ("weight", weight)):
            if isinstance(tensor, Tensor) and tensor.requires_grad:
                _refuse_gradient(name, group)
    if _needs_operator(input, residual, weight):
        torch.ops.ringfence.all_reduce_rms_norm(input, residual, weight, eps, _name_of(group))
    else:
        _rms_norm(engine_of(group), input, residual, weight, eps)
    return input, residual


def all_reduce_quantized(tensor: Tensor, group: Group) -> None:
    if _needs_operator(tensor):
        torch.ops.ringfence.all_reduce_quantized(tensor, _name_of(group))
    else:
        sum_quantized(engine_of(group), tensor, tensor)


def sum_quantized(engine: Engine, input: Tensor, output: Tensor, blocks: bool = True) -> Work:
    """An `input` that is not also the `output` is replaced with what rounding lost."""
    opts = BLOCKING if blocks else ASYNCHRONOUS
    return engine.run("all_reduce_quantized", input, output, "sum", None, opts)


def _rms_norm(engine: Engine, input: Tensor, residual: Tensor, weight: Tensor, eps: float) -> None:
    if getattr(input, "is_cuda", False):
        engine.cuda.run_with_norm(input, residual, weight, eps)
    else:
        engine.handle.call_with_norm((input, residual, weight, eps))


def _needs_operator(*tensors: Any) -> bool:
    if torch.compiler.is_compiling() or is_in_a_mode() or profiler._is_profiler_enabled:
        return True
    for tensor in tensors:
        if tensor.is_meta if type(tensor) in PLAIN else isinstance(tensor, Tensor):
            return True
    return False


@dynamo.hidden
def _refuse_gradient(name: str, group: Group) -> NoReturn:
    engine_of(group).reject(
        "all_reduce_rms_norm",
        f"{name} requires a gradient, but this call has no backward pass and overwrites its "
        "inputs; call it under torch.no_grad() or torch.inference_mode()",
    )


def _name_of(group: Group) -> str:
    return "" if group is None else group.group_name


def _engine_named(group: str) -> Engine:
    return engine_of(c10d._resolve_process_group(group) if group else None)


def _rms_norm_kernel(
    input: Tensor, residual: Tensor, weight: Tensor, eps: float, group: str
) -> None:
    _rms_norm(_engine_named(group), input, residual, weight, eps)


def _quantized_kernel(tensor: Tensor, group: str) -> None:
    sum_quantized(_engine_named(group), tensor, tensor)


# The operators stay registered only as long as their library lives.
_library = torch.library.Library(NAME, "DEF")
for _name, _parameters, _kernel in (
    (
        "all_reduce_rms_norm",
        "Tensor(a!) input, Tensor(b!) residual, Tensor weight, float eps",
        _rms_norm_kernel,
    ),
    ("all_reduce_quantized", "Tensor(a!) tensor", _quantized_kernel),
):
    _library.define(f"{_name}({_parameters}, str group) -> ()")
    _library.impl(_name, dynamo.hidden(_kernel), "CompositeExplicitAutograd")
    torch.library.register_fake(f"{NAME}::{_name}", lambda *_: None, lib=_library)
