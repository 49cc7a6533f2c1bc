"""Sends each call down the path that its tensors and options need."""

import sys
from collections.abc import Sequence
from types import FrameType
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd import profiler

from ringfence._exit import closed_at_exit
from ringfence._native import Handle, Shortcut
from ringfence._torch.cuda import Cuda
from ringfence._torch.options import OPERATORS
from ringfence._torch.tensors import mapped, results_of, tensors_of
from ringfence._torch.work import FINISHED, Batch, HostWork, Work, seconds
from ringfence._types import Arguments

_PLAIN = {Tensor, torch.nn.Parameter}
_UNSET_TIMEOUT = dist.AllreduceOptions().timeout
_BATCH_CODE = dist.batch_isend_irecv.__code__
# From here to `batch_isend_irecv`, with room for torch function modes in between.
_BATCH_DEPTH = 16


class Engine:
    """One rank's communicator and the state of calls on it."""

    def __init__(self, handle: Handle) -> None:
        self.handle = closed_at_exit(handle)
        self.cuda = Cuda(handle)
        self.shortcut = Shortcut(handle, Tensor, profiler, OPERATORS, _UNSET_TIMEOUT).run
        self._batch: Batch | None = None
        self._implied: tuple[FrameType, Batch] | None = None

    def reject(self, kind: str, problem: str) -> NoReturn:
        self.handle.reject(f"{kind}: {problem}")

    def run(self, kind: str, input: Any, output: Any, op: Any, root: int | None, opts: Any) -> Work:
        return self.run_all([(kind, input, output, op, root, 0)], opts)

    def run_all(self, calls: Sequence[Arguments], opts: Any) -> Work:
        """Collectives of one kind on one device, or with no `opts` a send or a receive."""
        if not calls:
            return FINISHED
        tensors = tensors_of(calls)
        if not _PLAIN.issuperset(map(type, tensors)):
            calls = [self._unwrapped(call) for call in calls]
            tensors = tensors_of(calls)
        on_cuda = bool(tensors) and tensors[0].is_cuda
        if profiler._is_profiler_enabled:
            with profiler.record_function(f"ringfence:{calls[0][0]}"):
                work = self._issue(calls, on_cuda, opts)
        else:
            work = self._issue(calls, on_cuda, opts)
        if self._batch is not None and work is not self._batch:
            self._batch._works.append(work)
        return work

    def _issue(self, calls: Sequence[Arguments], on_cuda: bool, opts: Any) -> Work:
        blocking = opts is not None and not opts.asyncOp
        if on_cuda:
            if opts is None:
                return self._post_on_cuda(calls[0])
            return self.cuda.collectives(calls, blocking)
        timeout = 0.0 if opts is None else seconds(opts.timeout)
        if blocking and not timeout:
            for call in calls:
                self.handle.call(call)
            return FINISHED
        work = HostWork([self.handle.start(call) for call in calls], results_of(calls), timeout)
        if blocking:
            work.wait()
        return work

    def _unwrapped(self, call: Arguments) -> Arguments:
        """Calls skip PyTorch's dispatcher, which would have opened tensor subclasses."""
        kind, input, output, *_ = call

        def unwrap(tensor: Any) -> Tensor:
            if not isinstance(tensor, Tensor):
                self.reject(kind, f"a {type(tensor).__name__} is not a tensor")
            if hasattr(tensor, "trigger_wait"):
                return unwrap(tensor.trigger_wait())
            if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
                self.reject(kind, f"a {type(tensor).__name__} has no memory of its own")
            return tensor

        plain_input = mapped(unwrap, input)
        plain_output = plain_input if output is input else mapped(unwrap, output)
        return kind, plain_input, plain_output, call[3], call[4], call[5]

    def start_batch(self) -> None:
        self._batch = Batch()

    def end_batch(self) -> Work:
        batch, self._batch = self._batch, None
        return FINISHED if batch is None else self._release(batch)

    def _release(self, batch: Batch) -> Batch:
        held, batch._held = batch._held, []
        if held:
            batch._works += self.cuda.messages(held)
        return batch

    def _post_on_cuda(self, call: Arguments) -> Work:
        """A batch must start as one, or a receive could hold up the send that it waits for."""
        if self._batch is not None:
            self._batch._held.append(call)
            return self._batch
        frame = _enclosing_batch()
        if frame is None:
            return self.cuda.messages([call])[0]
        if self._implied is None or self._implied[0] is not frame:
            self._implied = frame, Batch()
        batch = self._implied[1]
        batch._held.append(call)
        if len(batch._held) == sum(op.tensor.is_cuda for op in frame.f_locals["p2p_op_list"]):
            self._implied = None
            self._release(batch)
        return batch


def _enclosing_batch() -> FrameType | None:
    """PyTorch 2.11 does not tell a group written in Python where a batch starts and ends."""
    frame: FrameType | None = sys._getframe()
    for _ in range(_BATCH_DEPTH):
        if frame is None or frame.f_code is _BATCH_CODE:
            return frame
        frame = frame.f_back
    return None
