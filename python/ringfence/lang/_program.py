"""Records a program, and has the compiler in Rust check and compile it."""

from __future__ import annotations

import contextlib
import io
import sys
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from enum import Enum
from types import TracebackType
from typing import TYPE_CHECKING

from ringfence._native import Recorder
from ringfence.lang._chunks import Buffer, Buffers, Chunk, Contents, ReduceChunk
from ringfence.lang._reference import Ref
from ringfence.lang._sites import ProgramError, Site, Sites

if TYPE_CHECKING:
    from ringfence.lang.collectives import Collective
    from ringfence.lang.topologies import Topology

PROTOCOLS = ("Simple", "LL", "LL128")
RUNTIMES = ("msccl", "azure", "rccl")
_ROOTED = ("broadcast", "reduce", "gather", "scatter")
_COMPLAINTS_SHOWN = 4


class ThreadblockPolicy(Enum):
    auto = "auto"
    manual = "manual"


@dataclass
class _Session:
    """What MSCCLang keeps global, and what the command line shares with it."""

    program: MSCCLProgram | None = None
    runtime: str | None = None
    shown: ProgramError | None = None


session = _Session()


class _BufferNumbers(dict[Hashable, int]):
    def __init__(self, recorder: Recorder) -> None:
        super().__init__({Buffer.input: 0, Buffer.output: 1})
        self._recorder = recorder

    def __missing__(self, name: Hashable) -> int:
        self[name] = self._recorder.add_scratch(
            name.name if isinstance(name, Buffer) else str(name)
        )
        return self[name]


class MSCCLProgram:
    """A collective algorithm, written inside a `with` block.

    `runtime` is `msccl`, `azure` or `rccl`, to fit that executor's limits and dialect.
    `check_xml` and `dependence_nop` change nothing: the result is always verified, and each wait
    stands at the step that needs it.
    """

    def __init__(
        self,
        name: str,
        topo: Topology,
        collective: Collective,
        instances: int = 1,
        protocol: str = "Simple",
        threadblock_policy: ThreadblockPolicy = ThreadblockPolicy.auto,
        interleaved_replication: bool = True,
        instr_fusion: bool = True,
        check_xml: bool = True,
        dependence_nop: bool = False,
        *,
        runtime: str | None = None,
    ) -> None:
        self.name = name
        self.topo = topo
        self.collective = collective
        self.num_ranks = topo.num_nodes()
        self.instances = instances
        self.protocol = protocol
        self._manual = ThreadblockPolicy(threadblock_policy) is ThreadblockPolicy.manual
        self._interleaved = bool(interleaved_replication)
        self._fusion = bool(instr_fusion)
        self._runtime = session.runtime or runtime
        self._sites = Sites()
        self._site = self._sites.here()
        self._now = 0
        self._last_unwritten: tuple[Ref, Site] | None = None
        self._warned: set[str] = set()
        # Each is kept with the number of transfers that it reflects.
        self._compiled: tuple[int, str | Exception] | None = None
        self._buffers: tuple[int, Buffers] | None = None

        self._initial = collective.init_buffers()
        self._check_arguments()
        lengths = [
            max(len(buffers.get(buffer, ())) for buffers in self._initial)
            for buffer in (Buffer.input, Buffer.output)
        ]
        empty = []
        for rank, buffers in enumerate(self._initial):
            inputs = buffers.get(Buffer.input, [])
            empty += [(rank, index) for index, held in enumerate(inputs) if held is None]
            empty += [(rank, index) for index in range(len(inputs), lengths[0])]
        root = getattr(collective, "root", None) if collective.name in _ROOTED else None
        header = (collective.name, bool(collective.inplace), root, self.num_ranks)
        self._recorder = Recorder(self._sites, name, header, (lengths[0], lengths[1]), empty)
        self._buffer_numbers = _BufferNumbers(self._recorder)

    def _check_arguments(self) -> None:
        ranks = len(self._initial)
        if self.protocol not in PROTOCOLS:
            problem = f"there is no protocol {self.protocol!r}", f"use {', '.join(PROTOCOLS)}"
        elif self._runtime not in (None, *RUNTIMES):
            problem = f"there is no runtime {self._runtime!r}", f"use {', '.join(RUNTIMES)}"
        elif self.instances < 1:
            problem = f"the program has {self.instances} instances", "give it at least 1"
        elif ranks != self.num_ranks or ranks == 0:
            message = f"the collective has {ranks} ranks and the topology has {self.num_ranks}"
            problem = message, "give both the same number, of at least 1"
        elif not 0 <= (root := getattr(self.collective, "root", 0)) < ranks:
            problem = f"there is no rank {root} to be the root", f"use 0 to {ranks - 1}"
        else:
            return
        raise self._fault("bad-argument", *problem)

    def __enter__(self) -> MSCCLProgram:
        if session.program is not None:
            raise self._fault("bad-argument", "a program is already open", "end its `with` first")
        session.program = self
        return self

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        session.program = None
        used_none = isinstance(error, AttributeError) and "'NoneType'" in str(error)
        if used_none and self._last_unwritten and hasattr(Ref, getattr(error, "name", "") or ""):
            raise self._not_a_reference(None).with_traceback(traceback) from None

    @property
    def buffers(self) -> Buffers:
        """What each chunk holds now, as `buffers[rank][buffer][index]`."""
        if self._buffers is None or self._buffers[0] != self._now:
            self._buffers = self._now, [self._rank_buffers(r) for r in range(self.num_ranks)]
        return self._buffers[1]

    def generate_xml(self) -> str:
        """The verified schedule as MSCCL XML. Raises `ProgramError` if the program is wrong."""
        if self._compiled is None or self._compiled[0] != self._now:
            instances = (self.instances, self._interleaved)
            outcome, warnings = self._recorder.compile(
                self.protocol, instances, self._manual, self._fusion, self._runtime
            )
            for warning in (warning for warning in warnings if warning not in self._warned):
                print(warning, end="\n\n", file=sys.stderr)
            self._warned.update(warnings)
            if isinstance(outcome, str):
                outcome = self._run_own_check() or outcome
            self._compiled = self._now, outcome
        if isinstance(self._compiled[1], Exception):
            raise self._compiled[1]
        return self._compiled[1]

    def check(self) -> bool:
        """Whether the program compiles and is right. Prints why not to standard error."""
        try:
            self.generate_xml()
        except ProgramError as error:
            print(error, file=sys.stderr)
            session.shown = error
            return False
        return True

    def _run_own_check(self) -> Exception | None:
        """What the collective's `check` prints must not land in the XML."""
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            passed = self.collective.check(self)
        if passed is None or passed:
            print(printed.getvalue(), end="", file=sys.stderr)
            return None
        notes = printed.getvalue().splitlines()
        if len(notes) > _COMPLAINTS_SHOWN:
            notes[_COMPLAINTS_SHOWN:] = [f"and {len(notes) - _COMPLAINTS_SHOWN} more lines"]
        fix = "correct the transfers into those chunks"
        own = self._initial[0]
        is_aliased = own.get(Buffer.input) is own.get(Buffer.output) or any(
            self.collective.get_buffer_index(0, buffer, 0)[0] is not buffer
            for buffer in (Buffer.input, Buffer.output)
        )
        if self.collective.inplace and not is_aliased:
            notes.append("it is declared in place, so a write to the output replaces the input")
            fix = "`init_buffers` makes two separate buffers: pass inplace=False"
        message = f"{type(self.collective).__name__}.check rejects the result"
        return self._fault("wrong-result", message, fix, notes, self._site)

    def _rank_buffers(self, rank: int) -> dict[Hashable, list[Contents]]:
        lengths = (
            (name, n, self._recorder.length(rank, n)) for name, n in self._buffer_numbers.items()
        )
        return {
            name: [self._contents((rank, number, index)) for index in range(length)]
            for name, number, length in lengths
        }

    def _contents(self, location: tuple[int, int, int]) -> Contents:
        inputs = (self._initial[r][Buffer.input][i] for r, i in self._recorder.contents(location))
        chunks = [held for held in inputs if isinstance(held, Chunk)]
        return ReduceChunk(location[0], chunks) if len(chunks) > 1 else next(iter(chunks), None)

    def _check_link(self, source: Ref, destination: Ref) -> None:
        sender, receiver = source._start[0], destination._start[0]
        # The recorder words the error for a rank that does not exist.
        if not 0 <= receiver < self.num_ranks or self.topo.link(sender, receiver):
            return
        routes, frontier = {sender: [sender]}, [sender]
        for rank in frontier:
            for peer in range(self.num_ranks):
                if peer not in routes and self.topo.link(rank, peer):
                    routes[peer] = [*routes[rank], peer]
                    frontier.append(peer)
        fix = "use a topology that connects them"
        if receiver in routes:
            fix = f"relay it along {' -> '.join(map(str, routes[receiver]))}, or {fix}"
        message = f"{self.topo.name} has no link from rank {sender} to rank {receiver}"
        raise self._fault("no-link", message, fix, [f"this moves {source._name()}"])

    def _not_a_reference(self, value: object) -> Exception:
        if value is not None or self._last_unwritten is None:
            message = f"a reference to chunks is needed here, not {type(value).__name__}"
            fix = "write `a.reduce(b)`, where both come from `chunk(rank, buffer, index)`"
            return self._fault("bad-argument", message, fix)
        reference, site = self._last_unwritten
        message = f"{reference._name()} is used before anything is written to it"
        fix = "copy a chunk there first, or correct the rank, buffer or index"
        return self._fault("uninitialized", message, fix, ["so `chunk` returned None"], site)

    def _fault(
        self, code: str, message: str, fix: str, notes: Sequence[str] = (), site: Site | None = None
    ) -> Exception:
        return Recorder.fault(self._sites, code, (message, list(notes), fix), site)


def _current() -> MSCCLProgram:
    if session.program is None:
        message, fix = "no program is open", "put this inside `with MSCCLProgram(...):`"
        raise Recorder.fault(Sites(), "bad-argument", (message, [], fix), None)
    return session.program


def chunk(rank: int, buffer: Hashable, index: int, size: int = 1) -> Ref | None:
    """A reference to `size` chunks from `index`, or None if the first is unwritten."""
    prog = session.program or _current()
    reference = Ref(prog, rank, buffer, index, size)
    # The author's own address is the one checked, since aliasing could bring it into range.
    if prog._recorder.is_written((rank, prog._buffer_numbers[buffer], index), size):
        return reference
    prog._last_unwritten = reference, prog._sites.here()
    return None


def XML() -> None:
    """Prints the open program's verified schedule."""
    print(_current().generate_xml(), end="")


def Check() -> bool:
    """Whether the open program compiles and is right. Prints why not to standard error."""
    return _current().check()
