"""The handles that calls on host memory return."""

import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd import profiler
from torch.futures import Future

from ringfence import _completion, _native
from ringfence._types import Arguments


def seconds(timeout: timedelta | None) -> float:
    """PyTorch marks an unset timeout as zero or negative. This gives 0 for both."""
    return max(timeout.total_seconds(), 0.0) if timeout else 0.0


def completed_future(results: list[Tensor], device: torch.device | None = None) -> Future:
    future = Future(devices=None if device is None else [device])
    future.set_result(results)
    return future


class Work(dist.Work):  # type: ignore[misc]
    """A call that is over. Subclasses stand for calls that may not be."""

    _source: int | None = None

    def __init__(self, results: list[Tensor]) -> None:
        super().__init__()
        self._results = results

    def _giving(self, results: list[Tensor]) -> "Work":
        self._results = results
        return self

    def wait(self, timeout: timedelta | None = None) -> bool:
        return True

    def is_completed(self) -> bool:
        return True

    def get_future(self) -> Future:
        return completed_future(self._results)

    def result(self) -> list[Tensor]:
        return self._results

    def synchronize(self) -> None:
        self.wait()

    def block_current_stream(self) -> None:
        self.wait()

    def exception(self) -> Exception | None:
        try:
            if self.is_completed():
                self.wait()
        except RuntimeError as error:
            return error
        return None

    def is_success(self) -> bool:
        return self.exception() is None

    def source_rank(self) -> int:
        if self._source is None:
            raise RuntimeError("only a finished receive has a source rank")
        return self._source

    def _source_rank(self) -> int:
        return self.source_rank()


# Blocking calls share one handle, as making one costs more than a small all-reduce.
FINISHED = Work([])


class HostWork(Work):
    """Calls that finish in order. `finish` runs once after they succeed, before anyone is told."""

    _future: Future | None = None

    def __init__(
        self,
        calls: Sequence[_native.Work],
        results: list[Tensor],
        timeout: float = 0.0,
        finish: Callable[[], None] | None = None,
    ) -> None:
        super().__init__(results)
        self._calls, self._timeout, self._finish = calls, timeout, finish
        self._finishing = threading.Lock()

    def wait(self, timeout: timedelta | None = None) -> bool:
        limit = seconds(timeout) or self._timeout
        if profiler._is_profiler_enabled:
            with profiler.record_function("ringfence:wait"):
                self._wait(limit)
        else:
            self._wait(limit)
        return True

    def _wait(self, limit: float = 0.0) -> None:
        for call in self._calls:
            self._source = call.wait(limit)
        if self._finish is not None:
            with self._finishing:
                if self._finish is not None:
                    self._finish()
                    self._finish = None

    def is_completed(self) -> bool:
        if not all(call.done() for call in self._calls):
            return False
        with suppress(RuntimeError):  # A failed call is complete too.
            self._wait()
        return True

    def get_future(self) -> Future:
        if self._future is None:
            outcome = Future()
            # DDP would read an exception set from Python as tensors. One that a callback raises
            # becomes a real error.
            self._future = outcome.then(_unwrap)
            last = self._calls[-1]

            def complete() -> None:
                try:
                    self._wait()
                except Exception as error:
                    outcome.set_exception(error)
                else:
                    outcome.set_result(self._results)

            if last.done() or not _completion.threads.call_when_done(last, complete):
                complete()
        return self._future


def _unwrap(future: Future) -> Any:
    return future.value()


class Batch(Work):
    """Calls made together. Sends and receives on CUDA are held back, to start as one group."""

    def __init__(self) -> None:
        super().__init__([])
        self._held: list[Arguments] = []
        self._works: list[Work] = []

    def wait(self, timeout: timedelta | None = None) -> bool:
        if self._held:
            raise RuntimeError("a send or receive cannot be awaited before its batch has ended")
        return all(work.wait(timeout) for work in self._works)

    def is_completed(self) -> bool:
        return not self._held and all(work.is_completed() for work in self._works)

    def result(self) -> list[Tensor]:
        return [tensor for work in self._works for tensor in work.result()]

    def get_future(self) -> Future:
        futures = [work.get_future() for work in self._works]
        if len(futures) == 1:
            return futures[0]
        return torch.futures.collect_all(futures).then(
            lambda _: [tensor for future in futures for tensor in future.wait()]
        )
