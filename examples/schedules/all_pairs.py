"""All-pairs all-reduce: each rank sums one chunk from all the others, and sends it back.

Two rounds at any number of ranks, so it suits small messages. Its thread blocks are assigned by
hand, one for each peer.
"""

import argparse

from ringfence.lang import Buffer, MSCCLProgram, ThreadblockPolicy, chunk
from ringfence.lang.collectives import AllReduce
from ringfence.lang.topologies import fully_connected


def all_pairs(ranks: int, instances: int = 1) -> MSCCLProgram:
    collective = AllReduce(ranks, chunk_factor=ranks, inplace=True)
    with MSCCLProgram(
        "all_pairs", fully_connected(ranks), collective, instances, "LL", ThreadblockPolicy.manual
    ) as program:
        for owner in range(ranks):
            peers = [rank for rank in range(ranks) if rank != owner]
            total = chunk(owner, Buffer.input, owner)
            for peer in peers:
                part = chunk(peer, Buffer.input, owner)
                total.reduce(part.copy(owner, "parts", sendtb=owner, recvtb=peer), sendtb=owner)
            for peer in peers:
                total.copy(peer, sendtb=peer, recvtb=owner)
    return program


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ranks", type=int)
    parser.add_argument("--instances", type=int, default=1)
    print(all_pairs(**vars(parser.parse_args())).generate_xml(), end="")
