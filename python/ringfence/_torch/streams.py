"""Reads and changes the current CUDA stream.

`torch.cuda`'s own functions look for a driver each time, which costs more than a whole call.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch.cuda import Stream


def current(device: int | None) -> Stream:
    index = torch._C._cuda_getDevice() if device is None else device
    stream_id, device_index, device_type = torch._C._cuda_getCurrentStream(index)
    return Stream(stream_id=stream_id, device_index=device_index, device_type=device_type)


@contextmanager
def using(stream: Stream) -> Iterator[None]:
    device, earlier = torch._C._cuda_getDevice(), current(stream.device_index)
    torch.cuda.set_stream(stream)
    try:
        yield
    finally:
        torch.cuda.set_stream(earlier)
        # Setting a stream also makes its device current.
        if device != stream.device_index:
            torch._C._cuda_setDevice(device)
