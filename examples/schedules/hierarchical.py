"""Hierarchical all-reduce: rings within each host, and rings across hosts.

Only a share of each rank's data crosses the network.
"""

import argparse

from ringfence.lang import Buffer, MSCCLProgram, chunk
from ringfence.lang.collectives import AllReduce
from ringfence.lang.topologies import distributed_fully_connected, ring


def reduce_round(ranks: range, start: int, size: int) -> None:
    """Leaves the sum of the i-th piece of `size` chunks on the i-th rank."""
    for piece in range(len(ranks)):
        route = [*ranks[piece + 1 :], *ranks[: piece + 1]]
        total, *others = (chunk(rank, Buffer.input, start + piece * size, size) for rank in route)
        for other in others:
            total = other.reduce(total, ch=piece)


def spread_round(ranks: range, start: int, size: int) -> None:
    """Copies the i-th piece from the i-th rank to the others."""
    for piece, owner in enumerate(ranks):
        total = chunk(owner, Buffer.input, start + piece * size, size)
        for rank in [*ranks[piece + 1 :], *ranks[:piece]]:
            total = total.copy(rank, ch=piece)


def hierarchical(hosts: int, ranks_per_host: int, instances: int = 1) -> MSCCLProgram:
    ranks = hosts * ranks_per_host
    topology = distributed_fully_connected(ring(ranks_per_host), hosts, remote_bw=1)
    collective = AllReduce(ranks, chunk_factor=ranks, inplace=True)
    machines = [range(first, first + ranks_per_host) for first in range(0, ranks, ranks_per_host)]
    with MSCCLProgram("hierarchical", topology, collective, instances) as program:
        for machine in machines:
            reduce_round(machine, 0, hosts)
        for local in range(ranks_per_host):
            counterparts = range(local, ranks, ranks_per_host)
            reduce_round(counterparts, local * hosts, 1)
            spread_round(counterparts, local * hosts, 1)
        for machine in machines:
            spread_round(machine, 0, hosts)
    return program


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("hosts", type=int)
    parser.add_argument("ranks_per_host", type=int)
    parser.add_argument("--instances", type=int, default=1)
    print(hierarchical(**vars(parser.parse_args())).generate_xml(), end="")
