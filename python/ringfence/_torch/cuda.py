"""Calls on CUDA tensors: their streams, and how long their memory must stay untouched.

A blocking call goes on the current stream. An asynchronous one goes on a side stream that first
waits for the current one, and waiting for it makes the caller's stream wait, not the host.
"""

import sys
import threading
import time
from collections.abc import Hashable, Sequence
from datetime import timedelta

import torch
from torch import Tensor
from torch.futures import Future

from ringfence._native import Handle
from ringfence._torch import streams
from ringfence._torch.tensors import listed, mapped, overwrite, results_of, tensors_of
from ringfence._torch.work import FINISHED, HostWork, Work, completed_future, seconds
from ringfence._types import Arguments

# A device receive needs to know its sender, so each device send is announced by an empty host
# message. PyTorch's tags have 32 bits.
_ANNOUNCEMENT_TAG = 1 << 40
_NOTHING = torch.empty(0, dtype=torch.uint8, device="cpu")
_POLL_SECONDS = 0.0005


class Cuda:
    """The CUDA side of one communicator, which is bound to one device."""

    def __init__(self, handle: Handle) -> None:
        self._handle = handle
        self._side_streams: dict[Hashable, torch.cuda.Stream] = {}
        self._used = False
        self._creator = threading.get_ident()
        self.device: int | None = None

    def bind(self, device: int) -> None:
        """Collective, the first time."""
        if self.device is None:
            self._handle.init_cuda(device)
            self.device = device
        elif device != self.device:
            self._handle.reject(
                f"a tensor is on cuda:{device}, but the group on cuda:{self.device}"
            )

    def bind_if_chosen(self, parent_device: int | None) -> None:
        """Binds now if every rank has clearly chosen its device. Collective.

        Left to the first tensor, binding blocks the host until all ranks have one, which a first
        call that is asynchronous or involves only two ranks does not expect.
        """
        if self._handle.size == 1:
            return
        device, chosen = parent_device, parent_device is not None
        if device is None and torch.cuda.is_initialized():
            device = torch.cuda.current_device()
            # Device 0 is also current on a rank that has yet to choose.
            chosen = device != 0 or torch.cuda.device_count() == 1
        votes = torch.tensor([device is None, chosen], device="cpu")
        self._handle.call(("all_reduce", votes, votes, "or", None, 0))
        if device is not None and votes.tolist() == [False, True]:
            self.bind(device)

    def drain(self) -> None:
        """Blocks the host until the current stream and this group's collectives are done."""
        if self._used:
            torch.cuda.current_stream(self.device).synchronize()
            self._side_stream(None).synchronize()

    def collectives(self, calls: Sequence[Arguments], blocking: bool) -> Work:
        if not blocking:
            return self._start(calls, None)
        if threading.get_ident() != self._creator and _shares_the_default_stream():
            # Threads that each drive a group reach this stream in a different order on each rank,
            # and it would wait for ever. So the thread waits instead of the stream.
            work = self._start(calls, None)
            work._synchronize_host()
            work.wait()
            return FINISHED
        packed, copies = self._prepare(calls)
        self._handle.enqueue(packed, torch._C._cuda_getCurrentRawStream(self.device))
        for target, source in copies:
            overwrite(target, source)
        return FINISHED

    def messages(self, calls: Sequence[Arguments]) -> list[Work]:
        """Starts sends and receives together."""
        # Streams match messages in order, so those that match by tag go through the host.
        works: list[Work] = [self._through_host(call) for call in calls if call[5]]
        sends_first = sorted((call for call in calls if not call[5]), key=lambda c: c[0] != "send")
        direct = [self._announced(call) for call in sends_first]
        if len(calls) > 1 and direct:
            works.append(self._start(direct, "batch"))
        elif direct:
            # A stream for each connection, so that an unmatched message holds up no other.
            kind, _, _, _, peer, _ = direct[0]
            work = self._start(direct, (kind, peer))
            work._source = peer if kind == "recv" else None
            works.append(work)
        return works

    def _announced(self, call: Arguments) -> Arguments:
        kind, input, output, _, peer, _ = call
        announcement = self._handle.start((kind, _NOTHING, _NOTHING, None, peer, _ANNOUNCEMENT_TAG))
        return call if peer is not None else (kind, input, output, None, announcement.wait(), 0)

    def _through_host(self, call: Arguments) -> Work:
        kind, input, output, _, peer, tag = call
        if kind == "send":
            sent = self._handle.start((kind, input.detach().cpu(), None, None, peer, tag))
            return HostWork([sent], [input])
        landing = torch.empty(output.shape, dtype=output.dtype, device="cpu")
        stream = torch.cuda.current_stream(output.device)

        def upload() -> None:
            with torch.cuda.stream(stream):
                overwrite(output, landing)

        received = self._handle.start((kind, None, landing, None, peer, tag))
        return HostWork([received], [output], finish=upload)

    def _side_stream(self, purpose: Hashable) -> torch.cuda.Stream:
        if purpose not in self._side_streams:
            # High priority also keeps it out of the pool that futures run their callbacks on.
            self._side_streams[purpose] = torch.cuda.Stream(self.device, priority=-1)
        return self._side_streams[purpose]

    def _start(self, calls: Sequence[Arguments], purpose: Hashable) -> "CudaWork":
        packed, copies = self._prepare(calls)
        origin, side = streams.current(self.device), self._side_stream(purpose)
        side.wait_stream(origin)
        mark = self._handle.enqueue(packed, side.cuda_stream)
        if copies:
            with streams.using(side):
                for target, source in copies:
                    overwrite(target, source)
        in_use = tensors_of(packed) + [target for target, _ in copies]
        in_use += [call[3] for call in packed if isinstance(call[3], Tensor)]
        mark = mark if purpose is None else None
        return CudaWork(self._handle, results_of(calls), in_use, origin, side, mark)

    def _prepare(
        self, calls: Sequence[Arguments]
    ) -> tuple[list[Arguments], list[tuple[Tensor, Tensor]]]:
        """Gives the calls on contiguous tensors, and the copies that must follow them."""
        tensors = tensors_of(calls)
        for tensor in tensors:
            if tensor.is_cuda:
                self.bind(tensor.get_device())
        self._used = True
        if all(map(_needs_no_copy, tensors)):
            return list(calls), []
        packed: list[Arguments] = []
        copies: list[tuple[Tensor, Tensor]] = []
        for kind, input, output, op, peer, tag in calls:
            source = mapped(_contiguous, input)
            target = source if output is input else mapped(_contiguous, output)
            packed.append((kind, source, target, op, peer, tag))
            for original, copy in zip(listed(output), listed(target), strict=True):
                if copy is original or (kind == "broadcast" and peer == self._handle.rank):
                    continue
                if any(n > 1 and not s for n, s in zip(copy.shape, original.stride(), strict=True)):
                    self._handle.reject(f"{kind}: output is an expanded view")
                copies.append((original, copy))
        return packed, copies


def _in_backward() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)


def _shares_the_default_stream() -> bool:
    """Autograd's threads do not count: the thread that called backward waits for them."""
    return not _in_backward() and torch.cuda.current_stream() == torch.cuda.default_stream()


def _needs_no_copy(tensor: Tensor) -> bool:
    return tensor.layout is not torch.strided or bool(tensor.is_contiguous())


def _contiguous(tensor: Tensor) -> Tensor:
    return tensor if _needs_no_copy(tensor) else tensor.detach().contiguous()


class CudaWork(Work):
    """Calls on a side stream.

    The allocator hands freed memory straight back to the stream that it came from. So tensors are
    held until that stream has waited for the calls, or else the allocator is told of the side
    stream, which is safe but delays reuse.
    """

    def __init__(
        self,
        handle: Handle,
        results: list[Tensor],
        in_use: list[Tensor],
        origin: torch.cuda.Stream,
        side: torch.cuda.Stream,
        mark: int | None,
    ) -> None:
        """`mark` stands for collectives on a GPU on which processes take turns."""
        self._in_use, self._origin, self._side = in_use, origin, side
        super().__init__(results)
        self._handle, self._mark = handle, mark
        self._done = side.record_event()
        self._future: Future | None = None

    def __del__(self) -> None:
        if not sys.is_finalizing():
            for tensor in self._in_use:
                tensor.record_stream(self._side)

    def wait(self, timeout: timedelta | None = None) -> bool:
        current = streams.current(self._side.device_index)
        self._give_way()
        current.wait_event(self._done)
        if current == self._origin:
            self._in_use = []
        if limit := seconds(timeout):
            self._block_host(limit)
        self._handle.check()
        return True

    def _give_way(self) -> None:
        """Makes the current stream wait in a way that hands the GPU to the peers.

        A wait for an event would instead hold it for a whole time slice, with nothing to run.
        """
        if self._mark is not None:
            stream = torch._C._cuda_getCurrentRawStream(self._side.device_index)
            self._handle.idle_until(self._mark, stream)

    def _synchronize_host(self) -> None:
        self._done.synchronize()

    def _block_host(self, limit: float) -> None:
        deadline = time.monotonic() + limit
        while not self._done.query():
            if time.monotonic() > deadline:
                self._handle.abort(f"a call on the GPU was not done after {limit:g} s")
                return
            time.sleep(_POLL_SECONDS)

    def is_completed(self) -> bool:
        return bool(self._done.query())

    def get_future(self) -> Future:
        if self._future is None:
            # Completing it records an event on the current stream, which its users wait for.
            with streams.using(self._side):
                self._future = completed_future(self._results, self._side.device)
            if self._mark is not None and _in_backward():
                # DDP waits for its futures' events in a later callback, where we cannot step in.
                torch.autograd.Variable._execution_engine.queue_callback(self._give_way)
        return self._future
