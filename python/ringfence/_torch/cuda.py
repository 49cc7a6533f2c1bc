"""Calls on CUDA tensors: their streams, and how long their memory must stay untouched.

A blocking call goes on the current stream. An asynchronous one goes on a side stream that first
waits for the current one, and waiting for it makes the caller's stream wait, not the host.
"""

import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from contextlib import nullcontext
from datetime import timedelta
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from ringfence._native import GpuCall, Handle
from ringfence._torch import dynamo, streams
from ringfence._torch.errors import make_error
from ringfence._torch.streams import Stream
from ringfence._torch.tensors import listed, mapped, overwrite, results_of, tensors_of
from ringfence._torch.work import Finished, HostWork, Work, completed_future, seconds
from ringfence._types import Arguments, Mark

# A device receive needs to know its sender, so each device send is announced by an empty host
# message. PyTorch's tags have 32 bits.
_ANNOUNCEMENT_TAG = 1 << 40
# A receive that names its sender has no use for the announcement, so this many are left unread.
_UNREAD_ANNOUNCEMENTS = 64
_POLL_SECONDS = 0.0005


class Cuda:
    """The CUDA side of one communicator, which is bound to one device."""

    def __init__(self, handle: Handle) -> None:
        self.handle = handle
        self.device: int | None = None
        self.spare_events: list[torch.cuda.Event] = []
        self._side_streams: dict[Hashable, Stream] = {}
        self._unread: Counter[int] = Counter()
        self._unread_lock = threading.Lock()
        self._used = False
        self._creator = threading.get_ident()

    def bind(self, device: int) -> None:
        """Collective, the first time."""
        if self.device is None:
            self.handle.init_cuda(device)
            self.device = device
        elif device != self.device:
            self.handle.reject(f"a tensor is on cuda:{device}, but the group on cuda:{self.device}")

    def bind_if_chosen(self, parent_device: int | None) -> None:
        """Binds now if every rank has clearly chosen its device. Collective.

        Left to the first tensor, binding blocks the host until all ranks have one, which a first
        call that is asynchronous or involves only two ranks does not expect.
        """
        if self.handle.size == 1:
            return
        device, chosen = parent_device, parent_device is not None
        if device is None and torch.cuda.is_initialized():
            device = torch.cuda.current_device()
            # Device 0 is also current on a rank that has yet to choose.
            chosen = device != 0 or torch.cuda.device_count() == 1
        # A group may be made while tensors are fake.
        with torch.utils._python_dispatch._disable_current_modes():
            votes = torch.tensor([device is None, chosen], device="cpu")
            self.handle.call(("all_reduce", votes, votes, "or", None, 0))
            if device is not None and votes.tolist() == [False, True]:
                self.bind(device)

    def drain(self) -> None:
        """Blocks the host until the current stream and this group's collectives are done."""
        if self._used:
            torch.cuda.current_stream(self.device).synchronize()
            self._side_stream(None).torch.synchronize()

    def run_plain(self, call: GpuCall) -> Work:
        if call.device != self.device:
            self.bind(call.device)
        input, output = call.input, call.output
        in_use = [input] if input is output else [input, output]
        return self._launch(call.enqueue, [output], in_use, call.is_blocking, None)

    def run(
        self,
        calls: Sequence[Arguments],
        tensors: list[Tensor],
        blocking: bool = False,
        purpose: Hashable = None,
    ) -> Work:
        """Calls that do not block go on the side stream for `purpose`. Collectives have none."""
        packed, copies = self._prepare(calls, tensors)
        in_use = tensors if packed is calls else tensors + tensors_of(packed)
        in_use = in_use + [call[3] for call in calls if type(call[3]) is Tensor]

        def enqueue(stream: int) -> Mark | None:
            mark = self.handle.enqueue(packed, stream)
            if copies:
                side = self._side_stream(purpose)
                with streams.using(side) if stream == side.raw else nullcontext():
                    for target, source in copies:
                        overwrite(target, source)
            return mark

        return self._launch(enqueue, results_of(calls), in_use, blocking, purpose)

    def run_with_norm(self, input: Tensor, residual: Tensor, weight: Tensor, eps: float) -> None:
        kind, tensors = "all_reduce_rms_norm", [input, residual, weight]
        if not (isinstance(residual, Tensor) and isinstance(weight, Tensor)):
            self.handle.reject(f"{kind}: residual and weight must be tensors")
        # As three calls, of which the first two work in place.
        calls = [(kind, it, None if it is weight else it, None, None, 0) for it in tensors]
        packed, copies = self._prepare(calls, tensors)
        input, residual, weight = in_use = [call[1] for call in packed]
        enqueue = partial(self.handle.enqueue_with_norm, (input, residual, weight, eps))
        self._launch(enqueue, [], in_use, True, None)
        for target, source in copies:
            overwrite(target, source)

    def _launch(
        self,
        enqueue: Callable[[int], Mark | None],
        results: list[Tensor],
        in_use: list[Tensor],
        blocking: bool,
        purpose: Hashable,
    ) -> Work:
        self._used = True
        if blocking and (
            threading.get_ident() == self._creator or not _shares_the_default_stream()
        ):
            enqueue(torch._C._cuda_getCurrentRawStream(self.device))
            return Finished(results)
        side = self._side_streams.get(purpose) or self._side_stream(purpose)
        origin = streams.current(side.device)
        side.follow(origin)
        mark = enqueue(side.raw)
        work = CudaWork(self, results, in_use, origin, side, mark)
        if blocking:
            # Threads that each drive a group reach the default stream in a different order on each
            # rank, and it would wait for ever. So the thread waits instead of the stream.
            work._done.synchronize()
            work.wait()
        return work

    def messages(self, calls: Sequence[Arguments]) -> list[Work]:
        """Starts sends and receives together."""
        works: list[Work] = []
        sends, receives = [], []
        for call in calls:
            if call[5]:
                # Streams match messages in order, so those that match by tag go through the host.
                works.append(self._through_host(call))
            elif call[0] == "send":
                self.handle.signal(call[4], _ANNOUNCEMENT_TAG)
                sends.append(call)
            else:
                receives.append(call)
        if not (sends or receives):
            return works
        direct = [*sends, *map(self._with_source, receives)]
        tensors = [call[1] if call[2] is None else call[2] for call in direct]
        # A stream for each connection, so that an unmatched message holds up no other.
        kind, _, _, _, peer, _ = direct[0]
        purpose = "batch" if len(calls) > 1 else (kind, peer)
        if self._are_ready(tensors):
            enqueue = partial(self.handle.enqueue, direct)
            work = self._launch(enqueue, tensors, tensors, False, purpose)
        else:
            work = self.run(direct, tensors, purpose=purpose)
        if kind == "recv" and len(direct) == 1:
            work._source = peer
        return [*works, work]

    def _with_source(self, receive: Arguments) -> Arguments:
        source = receive[4]
        with self._unread_lock:
            if source is not None:
                self._unread[source] += 1
                if self._unread[source] < _UNREAD_ANNOUNCEMENTS:
                    return receive
            while self._unread:
                peer, count = self._unread.popitem()
                self.handle.discard_signals(peer, _ANNOUNCEMENT_TAG, count)
        if source is None:
            source = self.handle.wait_for_signal(_ANNOUNCEMENT_TAG)
        return "recv", None, receive[2], None, source, 0

    def _through_host(self, call: Arguments) -> Work:
        kind, input, output, _, peer, tag = call
        if kind == "send":
            sent = self.handle.start((kind, input.detach().cpu(), None, None, peer, tag))
            return HostWork([sent], [input])
        landing = torch.zeros(output.shape, dtype=output.dtype, device="cpu")
        stream = torch.cuda.current_stream(output.device)

        def upload() -> None:
            with torch.cuda.stream(stream):
                overwrite(output, landing)

        received = self.handle.start((kind, None, landing, None, peer, tag))
        return HostWork([received], [output], finish=upload)

    def _side_stream(self, purpose: Hashable) -> Stream:
        if purpose not in self._side_streams:
            assert self.device is not None
            self._side_streams[purpose] = streams.new(self.device)
        return self._side_streams[purpose]

    def _are_ready(self, tensors: list[Tensor]) -> bool:
        """Binds the group to the tensors' GPU, and tells whether they need no copies."""
        are_ready = True
        for tensor in tensors:
            if tensor.get_device() != self.device and tensor.is_cuda:
                self.bind(tensor.get_device())
            if _needs_a_copy(tensor):
                are_ready = False
        return are_ready

    def _prepare(
        self, calls: Sequence[Arguments], tensors: list[Tensor]
    ) -> tuple[Sequence[Arguments], Sequence[tuple[Tensor, Tensor]]]:
        """Gives the calls on contiguous tensors, and the copies that must follow them."""
        if self._are_ready(tensors):
            return calls, ()
        packed: list[Arguments] = []
        copies: list[tuple[Tensor, Tensor]] = []
        for kind, input, output, op, peer, tag in calls:
            source = mapped(_contiguous, input)
            target = source if output is input else mapped(_contiguous, output)
            packed.append((kind, source, target, op, peer, tag))
            for original, copy in zip(listed(output), listed(target), strict=True):
                if copy is original or (kind == "broadcast" and peer == self.handle.rank):
                    continue
                if any(n > 1 and not s for n, s in zip(copy.shape, original.stride(), strict=True)):
                    self.handle.reject(f"{kind}: output is an expanded view")
                copies.append((original, copy))
        return packed, copies


def _in_backward() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)


def _shares_the_default_stream() -> bool:
    """Autograd's threads do not count: the thread that called backward waits for them."""
    return not _in_backward() and torch.cuda.current_stream() == torch.cuda.default_stream()


def _needs_a_copy(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and not tensor.is_contiguous()


def _contiguous(tensor: Tensor) -> Tensor:
    return tensor.detach().contiguous() if _needs_a_copy(tensor) else tensor


@dynamo.never_compiled
class CudaWork(Work):
    """Calls on a side stream.

    The allocator hands freed memory straight back to the stream that it came from. So tensors are
    held until that stream has waited for the calls, or else the allocator is told of the side
    stream, which is safe but delays reuse.
    """

    _future: Future | None = None
    _waiter: Stream | None = None

    def __init__(
        self,
        cuda: Cuda,
        results: list[Tensor],
        in_use: list[Tensor],
        origin: Stream,
        side: Stream,
        mark: Mark | None,
    ) -> None:
        self._cuda, self._in_use, self._origin, self._side = cuda, in_use, origin, side
        try:
            self._done = cuda.spare_events.pop()
        except IndexError:
            self._done = torch.cuda.Event()
        self._done.record(side.torch)
        self._mark, self._results = mark, results
        dist.Work.__init__(self)

    def __del__(self) -> None:
        if not sys.is_finalizing():
            for tensor in self._in_use:
                tensor.record_stream(self._side.torch)
            self._cuda.spare_events.append(self._done)

    def wait(self, timeout: timedelta | None = None) -> bool:
        if timeout:
            self._block_host(seconds(timeout))
        current = streams.current(self._side.device)
        # Each message of a batch waits for the same work.
        if current is not self._waiter:
            if self._mark is not None:
                self._give_way()
            self._done.wait(current.torch)
            self._waiter = current
            if current is self._origin:
                self._in_use = []
        self._cuda.handle.check()
        return True

    def _give_way(self) -> None:
        """Makes the current stream wait in a way that hands the GPU to the peers.

        A wait for an event would instead hold it for a whole time slice, with nothing to run.
        """
        if self._mark is not None:
            stream = torch._C._cuda_getCurrentRawStream(self._side.device)
            self._cuda.handle.idle_until(self._mark, stream)

    def _block_host(self, limit: float) -> None:
        deadline = time.monotonic() + limit
        while limit and not self._done.query():
            self._cuda.handle.check()
            if time.monotonic() > deadline:
                raise make_error(f"a call on the GPU is not done after {limit:g} s", "timeout", ())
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
