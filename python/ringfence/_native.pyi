from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import Any, Literal, NoReturn, TypedDict, final

from ringfence._types import Arguments, ErrorFactory, Mark, NormArguments
from ringfence.lang._sites import Site, Sites

__version__: str

def unique_id(errors: ErrorFactory) -> bytes: ...

class _Record(TypedDict):
    """One call. `collectives` and `messages` count its group's, and times are in nanoseconds."""

    id: int
    group: Any
    kind: str
    peer: int | None
    collectives: int
    messages: int
    inputs: list[list[int]]
    outputs: list[list[int]]
    dtype: str | None
    thread: int
    created: int
    completed: int | None
    enqueued: bool

def history() -> list[_Record]:
    """The recent calls of the handles that keep a history, oldest first."""

def clear_history() -> None: ...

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
        group: tuple[str, Sequence[int]] | None = None,
    ) -> Handle:
        """`group` is a name, and the global ranks in order, on which all ranks must agree."""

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
    def call_with_norm(self, parts: NormArguments) -> None:
        """Leaves the norm in the input, and adds the sum to the residual."""

    def enqueue_with_norm(self, parts: NormArguments, stream: int) -> None:
        """The same on a stream, for contiguous CUDA tensors."""

    def signal(self, peer: int | None, tag: int) -> None:
        """Sends an empty message, which the history leaves out."""

    def discard_signals(self, peer: int, tag: int, count: int) -> None:
        """Receives the next `count` signals from `peer`, without waiting for them."""

    def wait_for_signal(self, tag: int) -> int:
        """Gives the sender."""

    def keep_history(self, group: object, capacity: int) -> None:
        """`group` marks this handle's calls, and `capacity` limits those of the whole process."""

    def take_short_messages(self) -> None:
        """From now on a message in host memory may be shorter than its receiver's array."""

    def cuda_is_busy(self) -> bool: ...
    def init_cuda(self, device: int) -> None: ...
    def idle_until(self, mark: Mark, stream: int) -> None: ...
    def enqueue(self, group: Sequence[Arguments], stream: int) -> Mark | None:
        """The arrays must be contiguous, and not reused until the stream has passed the calls."""

    def split(self, color: int | None, key: int) -> Handle | None: ...
    def subgroup(
        self, ranks: Sequence[int], name: str, timeout: float | None, global_rank: int
    ) -> Handle:
        """Only `ranks` call. It fails at once if one of them has died, or has another list."""

    def shrink(self, excluded: Sequence[int]) -> Handle: ...
    def regroup(self, quorum: bool) -> Handle: ...
    def grow(self, id: bytes, size: int) -> Handle: ...
    def admit(self) -> Handle | None: ...
    def parent_ranks(self) -> list[int]: ...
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

    def wait_for(self, seconds: float) -> int | None:
        """Running out of time raises, but leaves the call and the communicator as they are."""

    def notify(self, queue: Queue, token: int) -> None:
        """Puts `token` in `queue` when the call ends."""

@final
class Shortcut:
    """`operators` names each `ReduceOp` by its hash."""

    def __new__(
        cls,
        handle: Handle,
        tensor_type: type,
        profiler: Any,
        operators: dict[int, str],
        unset_timeout: object,
    ) -> Shortcut: ...
    def run(self, kind: str, input: Any, output: Any, opts: Any) -> Literal[True] | GpuCall | None:
        """Makes a blocking call on plain CPU tensors, or reads any call on plain CUDA tensors.

        None for all else, and for a call that has a timeout on the CPU or is profiled.
        """

@final
class GpuCall:
    @property
    def input(self) -> Any: ...
    @property
    def output(self) -> Any: ...
    @property
    def device(self) -> int: ...
    @property
    def is_blocking(self) -> bool: ...
    def enqueue(self, stream: int) -> Mark | None: ...

@final
class Queue:
    def put(self, token: int) -> None: ...
    def get(self, milliseconds: int) -> int | None: ...

@final
class SharedBytes:
    def __new__(cls, errors: ErrorFactory, bytes: int) -> SharedBytes: ...
    @property
    def address(self) -> int: ...

# Rank, buffer and index. Buffer 0 is the input, 1 the output, and others come from `add_scratch`.
_Chunk = tuple[int, int, int]
# A range's first chunk, and how many transfers there were when the reference was taken.
_Reference = tuple[_Chunk, int]

@final
class Recorder:
    """One MSCCLang program. Its faults are raised as `sites.error` makes them."""

    def __new__(
        cls,
        sites: Sites,
        name: str,
        collective: tuple[str, bool, int | None, int],
        lengths: tuple[int, int],
        empty: list[tuple[int, int]],
    ) -> Recorder:
        """`collective` is its name, whether it is in place, its root and its number of ranks."""

    @staticmethod
    def fault(
        sites: Sites, code: str, words: tuple[str, list[str], str], site: Site | None
    ) -> Exception:
        """`words` are the message, the notes and the help."""

    def add_scratch(self, name: str) -> int: ...
    def length(self, rank: int, buffer: int) -> int: ...
    def describe(self, start: _Chunk, size: int) -> str: ...
    def is_written(self, start: _Chunk, size: int) -> bool: ...
    def contents(self, chunk: _Chunk) -> list[tuple[int, int]]:
        """The rank and index of each input chunk that it adds up."""

    def check_fresh(self, reference: _Reference, size: int, site: Site) -> None: ...
    def record(
        self,
        reduces: bool,
        references: tuple[_Reference, _Reference],
        size: int,
        route: tuple[int, int, int],
        site: Site,
    ) -> int:
        """`route` is `sendtb`, `recvtb` and `ch`. Returns the number of transfers."""

    def compile(
        self,
        protocol: str,
        instances: tuple[int, bool],
        manual: bool,
        fusion: bool,
        runtime: str | None,
    ) -> tuple[str | Exception, list[str]]:
        """`instances` is their number and whether they interleave. Returns XML and warnings."""
