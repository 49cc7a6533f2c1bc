"""Mistakes, as `python -m ringfence.lang` reports them."""

# Reports are compared as they are printed, long lines included.
# ruff: noqa: E501

import textwrap

import pytest

from lang.support import compile_file, steps

PREAMBLE = """\
from msccl.collectives import *
from msccl.language import *
from msccl.language.collectives import AllGather, AllReduce
from msccl.topologies.distributed import *
I, O = Buffer.input, Buffer.output
with MSCCLProgram("p", {topology}, {collective}, 1, threadblock_policy=ThreadblockPolicy.{policy}):
"""
SUM = "chunk(1, I, 0).reduce(chunk(0, I, 0)).reduce(chunk(2, I, 0))"


@pytest.fixture
def run(tmp_path):
    """Runs a program whose body starts on line 7."""

    def run(*lines, topology="line(3)", collective="AllReduce(3, 1, True)", policy="auto"):
        preamble = PREAMBLE.format(topology=topology, collective=collective, policy=policy)
        body = textwrap.indent("\n".join([*lines, "Check()", "XML()"]), "    ")
        (tmp_path / "p.py").write_text(preamble + body)
        return compile_file("p.py", cwd=tmp_path)

    return run


def assert_refused(result, expected):
    assert (result.returncode, result.stdout) == (1, "")
    assert result.stderr == textwrap.dedent(expected).lstrip("\n")


def test_a_sound_program_prints_only_its_xml(run):
    result = run(f"c = {SUM}", "c.copy(0)", "c.copy(2)")
    assert (result.returncode, result.stderr) == (0, "")
    assert steps(result.stdout).count("r") == 2


def test_a_missing_contribution(run):
    result = run("c = chunk(1, I, 0).reduce(chunk(0, I, 0))", "c.copy(0)", "c.copy(2)")
    assert_refused(
        result,
        """
        error[wrong-result]: rank 0's output[0] lacks rank 2's input[0]
         --> p.py:9:5
          |
        7 |     c = chunk(1, I, 0).reduce(chunk(0, I, 0))
          |     ----------------------------------------- the sum for rank 0's output[0] ends here
        8 |     c.copy(0)
        9 |     c.copy(2)
          |     ^^^^^^^^^ overwrites rank 2's input[0], which nothing has read
          |
          = note: 3 output chunks are wrong in all
          = help: reduce it into the result before this: a loop may stop one step short, or a `copy` stand for a `reduce`
        """,
    )


def test_a_doubled_contribution(run):
    result = run(f"c = {SUM}", "chunk(0, I, 0).reduce(c)", "c.copy(2)")
    assert_refused(
        result,
        """
        error[wrong-result]: rank 0's output[0] counts rank 0's input[0] twice
         --> p.py:8:5
          |
        8 |     chunk(0, I, 0).reduce(c)
          |     ^^^^^^^^^^^^^^^^^^^^^^^^
          |     |
          |     adds rank 1's input[0] to rank 0's input[0], and both already hold rank 0's input[0]
          |     rank 0's output[0] is last written here
          |
          = help: use `copy` where the sum already includes the destination, or drop this `reduce`
        """,
    )


def test_a_stale_chunk(run):
    lines = [
        "own = chunk(1, I, 0)",
        "chunk(0, I, 0).copy(1)",
        "chunk(2, I, 0).reduce(own).copy(1).copy(0)",
    ]
    assert_refused(
        run(*lines),
        """
        warning[stale-chunk]: the reference to rank 1's input[0] is stale
         --> p.py:9:5
          |
        8 |     chunk(0, I, 0).copy(1)
          |     ---------------------- overwritten here, after the reference was taken
        9 |     chunk(2, I, 0).reduce(own).copy(1).copy(0)
          |     ^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^ used here, so this gets the new contents
          |
          = help: use it before the overwrite or save it in scratch; if the new contents are meant, call `chunk` again

        error[wrong-result]: rank 0's output[0] lacks rank 1's input[0]
         --> p.py:8:5
          |
        8 |     chunk(0, I, 0).copy(1)
          |     ^^^^^^^^^^^^^^^^^^^^^^ overwrites rank 1's input[0], which nothing has read
        9 |     chunk(2, I, 0).reduce(own).copy(1).copy(0)
          |     ------------------------------------------ the sum for rank 0's output[0] ends here
          |
          = note: 3 output chunks are wrong in all
          = help: reduce it into the result before this: a loop may stop one step short, or a `copy` stand for a `reduce`
        """,
    )


def test_a_stale_chunk_that_does_no_harm_is_only_a_warning(run):
    result = run("c = chunk(1, I, 0)", SUM, "c.copy(0)", "c.copy(2)")
    assert result.returncode == 0
    assert result.stderr.count("warning[stale-chunk]") == 2


def test_an_index_out_of_range_in_a_helper(run):
    result = run("def fetch(rank, index):", "    return chunk(rank, I, index)", "fetch(2, 1)")
    assert_refused(
        result,
        """
        error[out-of-range]: rank 2's input[1] is out of range: that buffer has 1 chunk
         --> p.py:8:9
          |
        8 |         return chunk(rank, I, index)
          |         ^^^^^^^^^^^^^^^^^^^^^^^^^^^^
          |
          = help: keep to indices from 0 to 0, or raise the collective's chunk factor
        called from p.py:9
        """,
    )


def test_a_link_that_the_topology_lacks(run):
    assert_refused(
        run("chunk(0, I, 0).copy(2)"),
        """
        error[no-link]: line(3) has no link from rank 0 to rank 2
         --> p.py:7:5
          |
        7 |     chunk(0, I, 0).copy(2)
          |     ^^^^^^^^^^^^^^^^^^^^^^
          |
          = note: this moves rank 0's input[0]
          = help: relay it along 0 -> 1 -> 2, or use a topology that connects them
        """,
    )


def test_a_manual_policy_with_no_thread_blocks_named(run):
    result = run(f"c = {SUM}", "c.copy(0)", "c.copy(2)", policy="manual")
    assert_refused(
        result,
        """
        error[thread-block]: the policy is manual, but no transfer names its thread blocks
         --> p.py:7:5
          |
        7 |     c = chunk(1, I, 0).reduce(chunk(0, I, 0)).reduce(chunk(2, I, 0))
          |     ^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^ moves rank 0's input[0] to rank 1, with no `sendtb` or `recvtb`
          |
          = help: pass both to each transfer, such as sendtb=1, recvtb=0 here, or use ThreadblockPolicy.auto
        """,
    )


@pytest.mark.parametrize(
    ("routes", "message"),
    [
        (["sendtb=0, recvtb=0"] * 2, "thread block 0 cannot send to both rank 0 and rank 2"),
        (["sendtb=0, recvtb=0, ch=1", "sendtb=2, recvtb=0"], "on both channel 0 and channel 1"),
    ],
)
def test_thread_blocks_that_cannot_be(run, routes, message):
    lines = [
        "c = chunk(1, I, 0).reduce(chunk(0, I, 0), sendtb=0, recvtb=0, ch=0)",
        "c.reduce(chunk(2, I, 0), sendtb=0, recvtb=2)",
        f"c.copy(0, {routes[0]})",
        f"c.copy(2, {routes[1]})",
    ]
    result = run(*lines, policy="manual")
    assert result.returncode == 1
    assert message in result.stderr


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("chunk(1, O, 2).copy(0)", "rank 1's output[2] is used before anything is written to it"),
        ("chunk(1, I, 0).reduce(chunk(1, 'tmp', 3))", "rank 1's tmp[3] is used before anything"),
        ("chunk(1, O, 1, 2).copy(0)", "rank 1's output[2] is used before anything"),
        ("chunk(0, I, 1)", "rank 0's input[1] is out of range: that buffer has 1 chunk"),
        ("chunk(0, I, 0).copy(1, O, 3)", "rank 1's output[3] is out of range"),
        ("chunk(0, I, 0).copy(1, 'tmp', 2**30)", "rank 1's tmp[1073741824] is out of range"),
        ("chunk(0, I, 0).copy(-1)", "there is no rank -1: the program has 3 ranks"),
        ("chunk(0, I, 0).copy(1, O)", "names no index"),
        ("chunk(0, I, 0).reduce(1)", "a reference to chunks is needed here, not int"),
        ("chunk(0, I, 0).split(2)", "does not split into 2 equal parts"),
        ("chunk(0, I, 1 / 2)", "TypeError"),
    ],
)
def test_other_mistakes_name_their_line(run, line, message):
    result = run(line, collective="AllGather(3, 1, True)")
    assert (result.returncode, result.stdout) == (1, "")
    assert message in result.stderr
    assert "p.py:7:" in result.stderr or '"p.py", line 7' in result.stderr
    assert "ringfence" not in result.stderr


def test_a_program_that_cannot_be_read_is_one_sentence(tmp_path):
    result = compile_file("absent.py", cwd=tmp_path)
    assert result.returncode == 2
    assert result.stderr == "error: cannot read absent.py: No such file or directory\n"
