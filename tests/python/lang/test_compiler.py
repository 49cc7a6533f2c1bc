"""What programs compile to."""

import re
import runpy
from xml.etree import ElementTree

import pytest
from ranks import ROOT

from lang.support import assert_runs_correctly, compile_file, steps
from ringfence.lang import (
    Buffer,
    Chunk,
    MSCCLProgram,
    ProgramError,
    ReduceChunk,
    ThreadblockPolicy,
    chunk,
    topologies,
)
from ringfence.lang.collectives import (
    AllGather,
    AllReduce,
    AllToAll,
    Broadcast,
    Collective,
    ReduceScatter,
    SendRecv,
)
from ringfence.lang.topologies import fully_connected

EXAMPLES = ROOT / "examples" / "schedules"
OUTSIDE = ROOT.parent / "shared" / "msccl" / "issue39.py"
IN, OUT = Buffer.input, Buffer.output


def example(name, *arguments):
    return runpy.run_path(EXAMPLES / f"{name}.py")[name](*arguments)


def program(collective, instances=1, **options):
    topology = fully_connected(collective.num_ranks)
    return MSCCLProgram("test", topology, collective, instances, **options)


def blocks(xml):
    return [block.attrib for block in ElementTree.fromstring(xml).find("gpu")]


@pytest.mark.parametrize("instances", [1, 3])
@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("ring", [5]),
        ("tree", [6]),
        ("all_pairs", [4]),
        ("halving_doubling", [4]),
        ("hierarchical", [2, 3]),
        ("two_step_all_to_all", [3, 2]),
    ],
)
def test_each_example_runs_straight_on_a_communicator(name, shape, instances):
    assert_runs_correctly(example(name, *shape, instances))


def test_a_ring_fuses_into_one_block_of_the_fewest_steps():
    xml = example("ring", 4).generate_xml()
    assert steps(xml) == ["s", "rrs", "rrs", "rrcs", "rcs", "rcs", "r"] * 4
    assert blocks(xml) == [{"id": "0", "send": "1", "recv": "3", "chan": "0"}]


def test_named_channels_and_blocks_are_kept_and_instances_get_fresh_ones():
    manual = {"threadblock_policy": ThreadblockPolicy.manual, "instr_fusion": False}
    with program(AllReduce(2, 1, True), 2, **manual) as written:
        total = chunk(1, IN, 0).reduce(chunk(0, IN, 0), sendtb=4, recvtb=4, ch=2)
        total.copy(0, sendtb=7, recvtb=7)
    routes = [(b["send"], b["recv"], b["chan"]) for b in blocks(written.generate_xml())]
    assert routes == [("1", "-1", "2"), ("1", "-1", "5"), ("-1", "1", "0"), ("-1", "1", "3")]


@pytest.mark.parametrize(("interleaved", "offsets"), [(True, [0, 2, 1, 3]), (False, [0, 1, 2, 3])])
def test_instances_split_each_chunk_or_the_whole_buffer(interleaved, offsets):
    with program(Broadcast(2, 2, True, 0), 2, interleaved_replication=interleaved) as written:
        for part in chunk(0, IN, 0, 2).split(2):
            part.copy(1)
    sends = ElementTree.fromstring(written.generate_xml()).find("gpu").iter("step")
    assert [int(step.get("srcoff")) for step in sends] == offsets


# msccl-tools compiles each of the next five wrongly.


def test_interleaved_instances_of_transfers_that_differ_in_size():
    with program(AllReduce(3, 2, True), 2) as written:
        for peer in (1, 2):
            chunk(0, IN, 0, 2).reduce(chunk(peer, IN, 0, 2))
        for peer in (1, 2):
            for index in (0, 1):
                chunk(0, IN, index).copy(peer)
    assert_runs_correctly(written)


def test_a_remote_reduce_between_different_addresses():
    with program(ReduceScatter(3, 1, False)) as written:
        for rank in range(3):
            total = chunk(rank, IN, rank).copy(rank, OUT, 0)
            total.reduce(chunk((rank + 1) % 3, IN, rank))
            total.reduce(chunk((rank + 2) % 3, IN, rank).copy((rank + 2) % 3, "parked"))
    assert_runs_correctly(written)


def test_a_wait_is_not_hoisted_above_the_step_that_it_needs():
    manual = {"threadblock_policy": ThreadblockPolicy.manual, "dependence_nop": True}
    with program(AllReduce(4, 1, True), **manual) as written:
        for distance in (1, 2):
            route = {"sendtb": distance, "recvtb": distance}
            parts = [chunk(r, IN, 0).copy(r ^ distance, "parts", **route) for r in range(4)]
            for part in parts:
                chunk(part.rank, IN, 0).reduce(part, sendtb=0)
    assert_runs_correctly(written)


def test_a_fused_receive_stays_on_the_channel_of_its_send():
    with program(AllReduce(3, 2, True)) as written:
        chunk(0, IN, 0).reduce(chunk(2, IN, 0).reduce(chunk(1, IN, 0)))
        chunk(0, IN, 1).reduce(chunk(1, IN, 1)).reduce(chunk(2, IN, 1))
        chunk(0, IN, 0, 2).copy(1).copy(2)
    assert_runs_correctly(written)


@pytest.mark.parametrize("interleaved", [True, False])
def test_instances_of_transfers_that_span_the_shares_of_ranks(interleaved):
    with program(AllGather(4, 1, True), 2, interleaved_replication=interleaved) as written:
        for size in (1, 2):
            for rank in range(4):
                chunk(rank, OUT, rank - rank % size, size).copy(rank ^ size)
    assert_runs_correctly(written)


def test_chunks_know_where_they_came_from_and_must_go():
    with program(AllToAll(2, 2, False)) as written:
        assert chunk(0, OUT, 0) is None
        for rank in range(2):
            whole = chunk(rank, IN, 3).group(chunk(rank, IN, 0))
            for part in whole.split(2):
                moved = part.copy(part.get_dst_rank(), OUT, part.get_dst_index())
                assert (moved.get_origin_rank(1), moved.get_origin_index(1)) == (
                    rank,
                    part.index + 1,
                )
    assert_runs_correctly(written)


class SumOnLast(Collective):
    def init_buffers(self):
        return [{IN: [Chunk(rank, 0)], OUT: [None]} for rank in range(self.num_ranks)]

    def check(self, prog):
        held = prog.buffers[-1][OUT][0]
        print(f"the last rank holds {len(getattr(held, 'chunks', [held]))}")
        return held == ReduceChunk(-1, [Chunk(rank, 0) for rank in range(self.num_ranks)])


def test_a_custom_collective_is_held_to_its_own_check(capsys):
    with program(SumOnLast(3, 1, False)) as written:
        total = chunk(0, IN, 0).copy(2, OUT, 0).reduce(chunk(2, IN, 0))
        with pytest.raises(ProgramError, match=r"(?s)SumOnLast\.check rejects.*holds 2"):
            written.generate_xml()
        total.reduce(chunk(1, IN, 0))
    assert 'coll="custom"' in written.generate_xml()
    assert capsys.readouterr().out == ""


def test_a_swap_and_a_broadcast_are_checked_too():
    with program(SendRecv(2, 1, False)) as swap:
        chunk(0, IN, 0).copy(1, OUT, 0)
        assert not swap.check()
        chunk(1, IN, 0).copy(0, OUT, 0)
        assert swap.check()
    with program(Broadcast(2, 1, True, root=1)) as from_the_wrong_root:
        chunk(0, IN, 0).copy(1)
    assert not from_the_wrong_root.check()


def test_topologies_have_their_links():
    def neighbours(topology, rank):
        assert list(topology.sources(rank)) == list(topology.destinations(rank))
        return {peer: topology.link(rank, peer) for peer in topology.destinations(rank)}

    assert neighbours(topologies.ring(5), 0) == {1: 1, 4: 1}
    assert neighbours(topologies.line(5), 0) == {1: 1}
    assert neighbours(topologies.star(4), 2) == {0: 1}
    assert neighbours(topologies.dgx1(), 2) == {0: 1, 1: 1, 3: 2, 6: 2}
    cluster = topologies.distributed_fully_connected(topologies.line(3), 2, 5)
    assert neighbours(cluster, 3) == {0: 5, 1: 5, 2: 5, 4: 1}


def fitted(runtime, *arguments):
    result = compile_file("--runtime", runtime, EXAMPLES / arguments[0], *arguments[1:])
    return result.stdout and ElementTree.fromstring(result.stdout), result.stderr


def test_a_long_ring_is_spread_over_channels_to_fit_64_steps_a_block():
    algo, warning = fitted("azure", "ring.py", 48)
    assert max(len(block) for block in algo.iter("tb")) <= 64
    assert "as written: steps in one thread block: 95, over azure's limit of 64" in warning


def test_many_peers_are_packed_into_64_blocks_without_fused_steps():
    algo, _ = fitted("rccl", "two_step_all_to_all.py", 1, 40)
    assert max(len(gpu) for gpu in algo) <= 64
    algo, _ = fitted("rccl", "ring.py", 4)
    assert {step.get("type") for step in algo.iter("step")} <= {"s", "r", "re", "cpy", "nop"}


def test_a_program_that_cannot_fit_is_told_why():
    xml, error = fitted("msccl", "ring.py", 4, "--instances", 33)
    assert not xml
    assert "channels: 33, over msccl's limit of 32" in error
    assert "use fewer instances" in error


def test_the_tutorial_program_runs_and_its_mistake_is_reported_as_shown(tmp_path):
    tutorial = (ROOT / "docs" / "tutorial.md").read_text()
    source = re.findall(r"```python\n(.*?)```", tutorial, re.DOTALL)[0]
    (tmp_path / "my_ring.py").write_text(source)
    schedule = tmp_path / "my_ring.xml"
    schedule.write_text(compile_file("my_ring.py", cwd=tmp_path).stdout)
    assert_runs_correctly(schedule)
    (tmp_path / "my_ring.py").write_text(
        source.replace("hop in range(1, N)", "hop in range(1, N - 1)")
    )
    report = compile_file("my_ring.py", cwd=tmp_path).stderr
    assert report.startswith("error[wrong-result]")
    assert report in tutorial


@pytest.mark.skipif(not OUTSIDE.exists(), reason=f"there is no {OUTSIDE}")
@pytest.mark.parametrize("gpus", [4, 8, 16])
@pytest.mark.parametrize("instances", [1, 4])
@pytest.mark.parametrize("protocol", ["Simple", "LL", "LL128"])
def test_an_outside_program_runs_unchanged(tmp_path, gpus, instances, protocol):
    schedule = tmp_path / "outside.xml"
    schedule.write_text(compile_file(OUTSIDE, gpus, instances, "--protocol", protocol).stdout)
    assert_runs_correctly(schedule)
