"""Double binary tree all-reduce: about 2 log2(n) hops.

Each half of the buffer has its own tree. One's leaves are the other's inner ranks, so that the
links carry even loads.
"""

import argparse

from ringfence.lang import Buffer, MSCCLProgram, chunk
from ringfence.lang.collectives import AllReduce
from ringfence.lang.topologies import fully_connected


def tree(ranks: int, instances: int = 1) -> MSCCLProgram:
    collective = AllReduce(ranks, chunk_factor=2, inplace=True)
    with MSCCLProgram("tree", fully_connected(ranks), collective, instances) as program:
        for half, heap in enumerate([range(ranks), range(ranks)[::-1]]):
            edges = [(heap[(node - 1) // 2], heap[node]) for node in range(1, ranks)]
            for parent, child in reversed(edges):
                chunk(parent, Buffer.input, half).reduce(chunk(child, Buffer.input, half), ch=half)
            for parent, child in edges:
                chunk(parent, Buffer.input, half).copy(child, ch=half)
    return program


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ranks", type=int)
    parser.add_argument("--instances", type=int, default=1)
    print(tree(**vars(parser.parse_args())).generate_xml(), end="")
