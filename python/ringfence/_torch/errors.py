"""Errors that handlers written for PyTorch's own backends catch too."""

from collections.abc import Sequence

import torch.distributed as dist

from ringfence._errors import ArgumentError, Error


class BackendError(Error, dist.DistBackendError):  # type: ignore[misc]
    pass


class BackendArgumentError(BackendError, ArgumentError):
    pass


def make_error(message: str, kind: str, ranks: Sequence[int]) -> Error:
    error = BackendArgumentError if kind == "invalid_argument" else BackendError
    return error(message, kind, ranks)
