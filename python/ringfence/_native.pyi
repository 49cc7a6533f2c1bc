from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import Any, NoReturn, final

from ringfence._types import Arguments, ErrorFactory

__version__: str

def unique_id(errors: ErrorFactory) -> bytes: ...

@final
class Handle:
    """A communicator. A bad argument fails it on every rank. A timeout of 0 is no limit."""

    @staticmethod
    def join(
        errors: ErrorFactory,
        id: bytes,
        rank: int,
        size: int,
        *,
        timeout: float | None = None,
        schedule: object = None,
        global_rank: int | None = None,
    ) -> Handle: ...
    @staticmethod
    def from_env(
        errors: ErrorFactory, timeout: float | None, schedule: object
    ) -> Handle | None: ...
    @property
    def rank(self) -> int: ...
    @property
    def size(self) -> int: ...
    @property
    def calls(self) -> int: ...
    def call(self, arguments: Arguments) -> int | None:
        """Runs a call on host arrays of any layout. A receive gives its sender."""

    def start(self, arguments: Arguments) -> Work: ...
    def init_cuda(self, device: int) -> None: ...
    def enqueue(self, group: Sequence[Arguments], stream: int) -> None:
        """The arrays must be contiguous, and not reused until the stream has passed the calls."""

    def split(self, color: int | None, key: int) -> Handle | None: ...
    def shrink(self, excluded: Sequence[int]) -> Handle: ...
    def reject(self, problem: str) -> NoReturn:
        """Tells the peers of a bad argument, and raises."""

    def check(self) -> None:
        """Raises if the communicator has failed."""

    def set_timeout(self, seconds: float) -> None: ...
    def save_recording(self, folder: str | PathLike[str]) -> Path: ...
    def abort(self, reason: str) -> None: ...
    def close(self) -> None: ...

@final
class Work:
    """A call in progress. Its arrays stay alive until it ends, even if this is dropped."""

    def done(self) -> bool: ...
    def wait(self, timeout: float = 0.0) -> int | None:
        """Here a timeout of 0 is the communicator's."""

    def notify(self, queue: Queue, token: int) -> None:
        """Puts `token` in `queue` when the call ends."""

@final
class Shortcut:
    """`operators` names each `ReduceOp` by its hash."""

    def __new__(
        cls, handle: Handle, tensor_type: type, profiler: Any, operators: dict[int, str]
    ) -> Shortcut: ...
    def run(self, kind: str, input: Any, output: Any, opts: Any) -> bool:
        """Makes the call if it is a blocking one on plain CPU tensors and nobody is profiling."""

@final
class Queue:
    def put(self, token: int) -> None: ...
    def get(self, milliseconds: int) -> int | None: ...

@final
class SharedBytes:
    def __new__(cls, errors: ErrorFactory, bytes: int) -> SharedBytes: ...
    @property
    def address(self) -> int: ...
