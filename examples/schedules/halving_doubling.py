"""Recursive halving and doubling all-reduce: a ring's traffic in 2 log2(n) hops.

The number of ranks must be a power of two.
"""

import argparse

from ringfence.lang import Buffer, MSCCLProgram, chunk
from ringfence.lang.collectives import AllReduce
from ringfence.lang.topologies import fully_connected


def halving_doubling(ranks: int, instances: int = 1) -> MSCCLProgram:
    if ranks.bit_count() != 1:
        raise ValueError(f"{ranks} ranks are not a power of two")
    collective = AllReduce(ranks, chunk_factor=ranks, inplace=True)
    sizes = [1 << level for level in range(ranks.bit_length() - 1)]
    with MSCCLProgram("halving_doubling", fully_connected(ranks), collective, instances) as program:
        for size in reversed(sizes):
            for rank in range(ranks):
                start = rank - rank % size
                theirs = chunk(rank ^ size, Buffer.input, start, size)
                chunk(rank, Buffer.input, start, size).reduce(theirs)
        for size in sizes:
            for rank in range(ranks):
                chunk(rank, Buffer.input, rank - rank % size, size).copy(rank ^ size)
    return program


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ranks", type=int)
    parser.add_argument("--instances", type=int, default=1)
    print(halving_doubling(**vars(parser.parse_args())).generate_xml(), end="")
