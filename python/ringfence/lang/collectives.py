"""What a program must compute."""

from __future__ import annotations

from collections.abc import Hashable
from typing import TYPE_CHECKING

from ringfence.lang._chunks import Buffer, Buffers, Chunk, Contents, ReduceChunk

if TYPE_CHECKING:
    from ringfence.lang._program import MSCCLProgram

__all__ = [
    "AllGather",
    "AllReduce",
    "AllToAll",
    "Broadcast",
    "Buffer",
    "Chunk",
    "Collective",
    "ReduceChunk",
    "ReduceScatter",
    "SendRecv",
]

# Looking up an enum's member is slow.
_INPUT, _OUTPUT = Buffer.input, Buffer.output


class Collective:
    """Subclass this for a custom collective.

    The verifier checks the result too if `name` is one that it knows, such as `gather`.
    """

    name = "custom"

    def __init__(
        self, num_ranks: int, chunk_factor: int, inplace: bool, *_: object, **__: object
    ) -> None:
        """Further arguments, which msccl-tools takes for MSCCL++, are ignored."""
        self.num_ranks = num_ranks
        self.chunk_factor = chunk_factor
        self.inplace = inplace

    def init_buffers(self) -> Buffers:
        """For each rank, its input and output: a `Chunk`, or None, at each index."""
        raise NotImplementedError(f"{type(self).__name__} must define init_buffers")

    def check(self, prog: MSCCLProgram) -> bool | None:
        """Returns False if `prog.buffers` is wrong. Runs once the verifier has passed it."""
        return True

    def get_buffer_index(self, rank: int, buffer: Hashable, index: int) -> tuple[Hashable, int]:
        """Where an address really lies, if one buffer is part of the other."""
        return buffer, index


class _Standard(Collective):
    # Whether the input and the output have a share for each rank, rather than one in all.
    _spans_ranks = (False, False)

    def _destination(self, rank: int, index: int) -> tuple[int, int]:
        return -1, index

    def init_buffers(self) -> Buffers:
        inputs, outputs = (
            self.chunk_factor * (self.num_ranks if spans else 1) for spans in self._spans_ranks
        )
        buffers: Buffers = []
        for rank in range(self.num_ranks):
            own: list[Contents] = [
                Chunk(rank, index, *self._destination(rank, index)) for index in range(inputs)
            ]
            buffers.append({Buffer.input: own, Buffer.output: [None] * outputs})
        return buffers

    def get_buffer_index(self, rank: int, buffer: Hashable, index: int) -> tuple[Hashable, int]:
        if not self.inplace:
            return buffer, index
        inner, outer = (
            (_INPUT, _OUTPUT) if self._spans_ranks == (False, True) else (_OUTPUT, _INPUT)
        )
        if buffer is not inner:
            return buffer, index
        is_share = self._spans_ranks[0] != self._spans_ranks[1]
        return outer, index + (rank * self.chunk_factor if is_share else 0)


class AllReduce(_Standard):
    name = "allreduce"


class AllGather(_Standard):
    name = "allgather"
    _spans_ranks = (False, True)

    def _destination(self, rank: int, index: int) -> tuple[int, int]:
        return -1, rank * self.chunk_factor + index


class ReduceScatter(_Standard):
    name = "reducescatter"
    _spans_ranks = (True, False)

    def _destination(self, rank: int, index: int) -> tuple[int, int]:
        return divmod(index, self.chunk_factor)


class AllToAll(_Standard):
    name = "alltoall"
    _spans_ranks = (True, True)

    def _destination(self, rank: int, index: int) -> tuple[int, int]:
        peer, offset = divmod(index, self.chunk_factor)
        return peer, rank * self.chunk_factor + offset


class Broadcast(_Standard):
    name = "broadcast"

    def __init__(
        self, num_ranks: int, chunk_factor: int, inplace: bool, root: int, *_: object, **__: object
    ) -> None:
        super().__init__(num_ranks, chunk_factor, inplace)
        self.root = root

    def init_buffers(self) -> Buffers:
        buffers = super().init_buffers()
        for rank, own in enumerate(buffers):
            if rank != self.root and not self.inplace:
                own[Buffer.input] = [None] * self.chunk_factor
        return buffers


class SendRecv(_Standard):
    """Two ranks swap their inputs."""

    name = "sendrecv"

    def __init__(self, num_ranks: int, chunk_factor: int, inplace: bool) -> None:
        if num_ranks != 2:
            raise ValueError(f"SendRecv is between 2 ranks, not {num_ranks}")
        super().__init__(num_ranks, chunk_factor, inplace)

    def check(self, prog: MSCCLProgram) -> bool:
        wrong = [
            f"rank {rank}'s output[{index}] should be rank {1 - rank}'s input[{index}], not {held}"
            for rank, own in enumerate(prog.buffers)
            for index, held in enumerate(own[Buffer.output])
            if held != Chunk(1 - rank, index)
        ]
        print(*wrong, sep="\n", end="")
        return not wrong
