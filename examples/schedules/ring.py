"""Ring all-reduce: the least traffic, in 2(n - 1) hops. Best for large messages."""

import argparse

from ringfence.lang import Buffer, MSCCLProgram, chunk
from ringfence.lang.collectives import AllReduce
from ringfence.lang.topologies import ring as ring_topology


def ring(ranks: int, instances: int = 1) -> MSCCLProgram:
    collective = AllReduce(ranks, chunk_factor=ranks, inplace=True)
    with MSCCLProgram("ring", ring_topology(ranks), collective, instances) as program:
        for index in range(ranks):
            total = chunk(index, Buffer.input, index)
            for hop in range(1, ranks):
                total = chunk((index + hop) % ranks, Buffer.input, index).reduce(total)
            for _ in range(1, ranks):
                total = total.copy((total.rank + 1) % ranks)
    return program


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ranks", type=int)
    parser.add_argument("--instances", type=int, default=1)
    print(ring(**vars(parser.parse_args())).generate_xml(), end="")
