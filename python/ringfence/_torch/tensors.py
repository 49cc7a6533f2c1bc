"""Helpers for a call's input or output, which is a tensor, a list of them or None."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from ringfence._types import Arguments


def listed(side: Any) -> list[Tensor]:
    return [] if side is None else list(side) if isinstance(side, (list, tuple)) else [side]


def tensors_of(calls: Iterable[Arguments]) -> list[Tensor]:
    tensors = []
    for _, input, output, *_ in calls:
        tensors += listed(input) if output is input else listed(input) + listed(output)
    return tensors


def results_of(calls: Iterable[Arguments]) -> list[Tensor]:
    """What a future gives: the outputs, or the input of a call that has none."""
    return [tensor for call in calls for tensor in listed(call[2]) or listed(call[1])]


def mapped(change: Callable[[Tensor], Tensor], side: Any) -> Any:
    if isinstance(side, (list, tuple)):
        return [change(tensor) for tensor in side]
    return None if side is None else change(side)


def overwrite(target: Tensor, source: Tensor) -> None:
    """Copies as a collective does: unseen by autograd, and into inference tensors too."""
    with torch.inference_mode():
        target.data.copy_(source)
