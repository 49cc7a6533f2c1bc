"""References to chunks, through which a program moves data."""

from __future__ import annotations

from collections.abc import Hashable
from sys import _getframe
from typing import TYPE_CHECKING

from ringfence.lang._chunks import Buffer, Chunk

if TYPE_CHECKING:
    from ringfence.lang._program import MSCCLProgram


class Ref:
    """`size` consecutive chunks of one rank's buffer. `chunk` and `copy` make them."""

    __slots__ = ("_start", "_taken", "buffer", "prog", "size")

    def __init__(
        self, prog: MSCCLProgram, rank: int, buffer: Hashable, index: int, size: int
    ) -> None:
        self.prog = prog
        self.buffer, index = prog.collective.get_buffer_index(rank, buffer, index)
        self.size = size
        self._start = (rank, prog._buffer_numbers[self.buffer], index)
        self._taken = prog._now

    @property
    def rank(self) -> int:
        return self._start[0]

    @property
    def index(self) -> int:
        return self._start[2]

    def copy(
        self,
        dst: int,
        buffer: Hashable = None,
        index: int = -1,
        sendtb: int = -1,
        recvtb: int = -1,
        ch: int = -1,
    ) -> Ref:
        """Copies these chunks to rank `dst`, and returns the copy.

        No buffer means the same buffer. No index means the same index there, or the end of a
        scratch buffer.
        """
        prog = self.prog
        if buffer is None:
            buffer, index = self.buffer, self.index if index == -1 else index
        elif index == -1 and buffer not in (Buffer.input, Buffer.output):
            index = prog._recorder.length(dst, prog._buffer_numbers[buffer])
        elif index == -1:
            message = f"the copy of {self._name()} names no index in rank {dst}'s buffer"
            raise prog._fault("bad-argument", message, "give one; only scratch is appended to")
        # As in MSCCLang, an aliased buffer is resolved as the sender sees it. So in an in-place
        # all-gather, a copy to a peer's input lands in the sender's share of the peer's output.
        buffer, index = prog.collective.get_buffer_index(self._start[0], buffer, index)
        copy = Ref(prog, dst, buffer, index, self.size)
        return copy._receive(False, self, (sendtb, recvtb, ch))

    def reduce(self, other_chunkref: Ref, sendtb: int = -1, recvtb: int = -1, ch: int = -1) -> Ref:
        """Adds the other chunks into these, and returns this reference."""
        if not isinstance(other_chunkref, Ref):
            raise self.prog._not_a_reference(other_chunkref)
        if other_chunkref.size != self.size:
            message = f"{other_chunkref._name()} and {self._name()} differ in size"
            raise self.prog._fault("bad-argument", message, "`split` the larger, or give `size`")
        return self._receive(True, other_chunkref, (sendtb, recvtb, ch))

    def _receive(self, reduces: bool, source: Ref, route: tuple[int, int, int]) -> Ref:
        prog = self.prog
        if source._start[0] != self._start[0]:
            prog._check_link(source, self)
        references = ((source._start, source._taken), (self._start, self._taken))
        site = prog._sites.of(_getframe(2))
        self._taken = prog._now = prog._recorder.record(reduces, references, self.size, route, site)
        return self

    def split(self, num: int) -> list[Ref]:
        """These chunks as `num` equal parts."""
        if num < 1 or self.size % num:
            message = f"{self._name()} does not split into {num} equal parts"
            raise self.prog._fault("bad-argument", message, f"use a divisor of {self.size}")
        self._check_fresh()
        size = self.size // num
        starts = range(self.index, self.index + self.size, size)
        return [Ref(self.prog, self.rank, self.buffer, start, size) for start in starts]

    def group(self, other: Ref) -> Ref:
        """The shortest range that covers both."""
        if not isinstance(other, Ref):
            raise self.prog._not_a_reference(other)
        if self._start[:2] != other._start[:2]:
            message = f"{self._name()} and {other._name()} cannot be grouped"
            raise self.prog._fault("bad-argument", message, "copy both into one buffer first")
        self._check_fresh()
        other._check_fresh()
        start = min(self.index, other.index)
        end = max(self.index + self.size, other.index + other.size)
        return Ref(self.prog, self.rank, self.buffer, start, end - start)

    def get_origin_rank(self, index: int = 0) -> int:
        return self._held(index).origin_rank

    def get_origin_index(self, index: int = 0) -> int:
        return self._held(index).origin_index

    def get_dst_rank(self, index: int = 0) -> int:
        return self._held(index).dst_rank

    def get_dst_index(self, index: int = 0) -> int:
        return self._held(index).dst_index

    def _held(self, offset: int) -> Chunk:
        rank, buffer, index = self._start
        held = self.prog._contents((rank, buffer, index + offset))
        if not isinstance(held, Chunk):
            message = f"{self._name()} holds {'a sum' if held else 'nothing'}, so has no one origin"
            raise self.prog._fault("bad-argument", message, "ask a chunk that was only copied")
        return held

    def _check_fresh(self) -> None:
        reference = (self._start, self._taken)
        self.prog._recorder.check_fresh(reference, self.size, self.prog._sites.here())

    def _name(self) -> str:
        return self.prog._recorder.describe(self._start, self.size)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Ref) and (self._start, self.size) == (other._start, other.size)

    def __hash__(self) -> int:
        return hash((self._start, self.size))

    def __repr__(self) -> str:
        return f"<Ref to {self._name()}>"
