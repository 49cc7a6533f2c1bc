"""Write a collective algorithm in MSCCLang, and compile it to a verified schedule.

`python -m ringfence.lang PROGRAM.py` runs a program that imports `msccl`, unchanged.
"""

from ringfence.lang._chunks import Buffer, Chunk, ReduceChunk
from ringfence.lang._program import XML, Check, MSCCLProgram, ThreadblockPolicy, chunk
from ringfence.lang._reference import Ref
from ringfence.lang._sites import ProgramError

__all__ = [
    "XML",
    "Buffer",
    "Check",
    "Chunk",
    "MSCCLProgram",
    "ProgramError",
    "ReduceChunk",
    "Ref",
    "ThreadblockPolicy",
    "chunk",
]
