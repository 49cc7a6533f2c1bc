"""Buffers, and what their chunks hold."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from enum import Enum
from typing import TypeAlias


class Buffer(Enum):
    """The caller's buffers. Any other hashable value names a scratch buffer."""

    input = "i"
    output = "o"
    scratch = "s"

    # Enum's own is written in Python, and a program looks buffers up a million times.
    __hash__ = object.__hash__

    def __str__(self) -> str:
        return self.value


@dataclass(order=True, unsafe_hash=True, slots=True)
class Chunk:
    """A chunk of one rank's input, and where it must end up, or -1 for several places."""

    origin_rank: int
    origin_index: int
    dst_rank: int = field(default=-1, compare=False)
    dst_index: int = field(default=-1, compare=False)

    def reduce(self, dst: int, chunk: "Chunk | ReduceChunk") -> "ReduceChunk":
        return ReduceChunk(dst, [self]).reduce(dst, chunk)


@dataclass(eq=False)
class ReduceChunk:
    """A sum. Two are equal if they add up the same chunks, in any order."""

    creation_rank: int
    chunks: list[Chunk]

    def reduce(self, dst: int, chunk: "Chunk | ReduceChunk") -> "ReduceChunk":
        added = chunk.chunks if isinstance(chunk, ReduceChunk) else [chunk]
        return ReduceChunk(self.creation_rank, self.chunks + added)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ReduceChunk) and sorted(self.chunks) == sorted(other.chunks)

    def __hash__(self) -> int:
        return hash(tuple(sorted(self.chunks)))


Contents: TypeAlias = Chunk | ReduceChunk | None
Buffers: TypeAlias = list[dict[Hashable, list[Contents]]]
"""For each rank, what each chunk of each buffer holds."""
