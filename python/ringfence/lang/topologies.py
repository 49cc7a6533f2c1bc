"""Which ranks may send to which. The compiler uses only whether a link exists."""

from collections.abc import Callable, Iterator, Sequence

__all__ = [
    "Topology",
    "dgx1",
    "dgx_a100",
    "distributed_fully_connected",
    "distributed_hub_and_spoke",
    "fully_connected",
    "hub_and_spoke",
    "line",
    "ring",
    "star",
]


class Topology:
    """`links[dst][src]` is the bandwidth from `src` to `dst`, or 0 for no link."""

    def __init__(
        self, name: str, links: Sequence[Sequence[float]], switches: Sequence[object] = ()
    ) -> None:
        self.name = name
        self.links = links
        self.switches = switches

    def num_nodes(self) -> int:
        return len(self.links)

    def nodes(self) -> range:
        return range(len(self.links))

    def link(self, src: int, dst: int) -> float:
        return self.links[dst][src]

    def sources(self, dst: int) -> Iterator[int]:
        return (src for src in self.nodes() if self.link(src, dst))

    def destinations(self, src: int) -> Iterator[int]:
        return (dst for dst in self.nodes() if self.link(src, dst))


def _build(name: str, size: int, bandwidth: Callable[[int, int], float]) -> Topology:
    ranks = range(size)
    links = [[0 if src == dst else +bandwidth(src, dst) for src in ranks] for dst in ranks]
    return Topology(name, links)


def fully_connected(num_nodes: int) -> Topology:
    return _build(f"fully_connected({num_nodes})", num_nodes, lambda src, dst: 1)


def hub_and_spoke(num_nodes: int) -> Topology:
    """Every rank reaches every other through one switch."""
    return _build(f"hub_and_spoke({num_nodes})", num_nodes, lambda src, dst: 1)


def ring(num_nodes: int) -> Topology:
    apart = (1, num_nodes - 1)
    return _build(f"ring({num_nodes})", num_nodes, lambda src, dst: abs(src - dst) in apart)


def line(num_nodes: int) -> Topology:
    return _build(f"line({num_nodes})", num_nodes, lambda src, dst: abs(src - dst) == 1)


def star(num_nodes: int, non_blocking: bool = True) -> Topology:
    """Rank 0 is the centre."""
    return _build(f"star({num_nodes})", num_nodes, lambda src, dst: 0 in (src, dst))


def dgx1() -> Topology:
    """Two cliques of four GPUs, joined rank to rank. A ring through all has double NVLinks."""
    loop = (0, 1, 3, 2, 6, 7, 5, 4)
    doubled = [{loop[i - 1], loop[i]} for i in range(8)]

    def nvlinks(src: int, dst: int) -> int:
        return 2 if {src, dst} in doubled else src // 4 == dst // 4 or src % 4 == dst % 4

    return _build("dgx1()", 8, nvlinks)


def dgx_a100() -> Topology:
    return _build("dgx_a100()", 8, lambda src, dst: 12)


def distributed_fully_connected(
    local_topology: Topology, num_copies: int, remote_bw: float
) -> Topology:
    """Copies of a machine, with a link between any two ranks of different machines."""
    size = local_topology.num_nodes()

    def bandwidth(src: int, dst: int) -> float:
        is_local = src // size == dst // size
        return local_topology.link(src % size, dst % size) if is_local else remote_bw

    return _build(f"{num_copies} machines of {local_topology.name}", size * num_copies, bandwidth)


# The two differ only in shared bandwidth, which the compiler does not model.
distributed_hub_and_spoke = distributed_fully_connected
