"""Two-step all-to-all: gather within a host, then cross the network in fewer, larger messages."""

import argparse

from ringfence.lang import Buffer, MSCCLProgram, chunk
from ringfence.lang.collectives import AllToAll
from ringfence.lang.topologies import fully_connected


def two_step_all_to_all(hosts: int, ranks_per_host: int, instances: int = 1) -> MSCCLProgram:
    ranks = hosts * ranks_per_host
    collective = AllToAll(ranks, chunk_factor=1, inplace=False)
    with MSCCLProgram("two_step", fully_connected(ranks), collective, instances) as program:
        for first in range(0, ranks, ranks_per_host):
            machine = range(first, first + ranks_per_host)
            for target in range(ranks):
                if target in machine:
                    for rank in machine:
                        chunk(rank, Buffer.input, target).copy(target, Buffer.output, rank)
                    continue
                courier, outbox = machine[target % ranks_per_host], f"for_rank_{target}"
                for rank in machine:
                    chunk(rank, Buffer.input, target).copy(courier, outbox)
                chunk(courier, outbox, 0, ranks_per_host).copy(target, Buffer.output, first)
    return program


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("hosts", type=int)
    parser.add_argument("ranks_per_host", type=int)
    parser.add_argument("--instances", type=int, default=1)
    print(two_step_all_to_all(**vars(parser.parse_args())).generate_xml(), end="")
