"""Operators whose C++ kernels cannot reach a group written in Python before PyTorch 2.14."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._C import _distributed_c10d as c10d


def _all_gather_out(group: Any, input: Tensor, size: int, *, out: Tensor) -> Tensor:
    c10d._register_work(out, group.all_gather_single(out, input))
    return out


def _shard_dim_alltoall(group: Any, input: Tensor, gather_dim: int, shard_dim: int) -> Tensor:
    sent = torch.stack(input.chunk(group.size(), shard_dim))
    received = torch.empty_like(sent)
    group.all_to_all_single(received, sent, [], []).wait()
    return torch.cat(received.unbind(), gather_dim)


@functools.cache
def install(group_type: type) -> list[Any]:
    """Takes over for groups of `group_type`. The cache keeps the registrations alive."""
    return [
        _divert("_c10d_functional", "all_gather_into_tensor_out", group_type, _all_gather_out),
        _divert("_dtensor", "shard_dim_alltoall", group_type, _shard_dim_alltoall),
    ]


def _divert(namespace: str, name: str, group_type: type, ours: Callable[..., Tensor]) -> Any:
    def kernel(theirs: Any, keys: Any, *args: Any, **kwargs: Any) -> Any:
        *operands, group = args
        if isinstance(group, str):
            group = c10d._resolve_process_group(group)
        if isinstance(group, group_type):
            return ours(group, *operands, **kwargs)
        return theirs.call_boxed(keys, *args, **kwargs)

    library = torch.library.Library(namespace, "IMPL")
    for key in ("CPU", "CUDA"):
        theirs = torch.library.get_kernel(f"{namespace}::{name}", key)
        library.impl(name, functools.partial(kernel, theirs), key, with_keyset=True)
    return library
