"""Runs programs, and the schedules that they compile to."""

import subprocess
import sys
from xml.etree import ElementTree

import numpy as np
from ranks import TIMEOUT, run

import ringfence


def compile_file(*arguments, cwd=None):
    command = [sys.executable, "-m", "ringfence.lang", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, cwd=cwd, check=False)


def steps(xml):
    return [step.get("type") for step in ElementTree.fromstring(xml).iter("step")]


def assert_runs_correctly(schedule):
    """Runs a program or an XML file on real processes, at a count that its chunks do not divide."""
    is_file = not hasattr(schedule, "generate_xml")
    algo = ElementTree.fromstring(schedule.read_text() if is_file else schedule.generate_xml())
    run(int(algo.get("ngpus")), _rank, ringfence.unique_id(), schedule, algo.attrib)


def _rank(rank, size, name, schedule, algo):
    communicator = ringfence.Communicator(name, rank, size, timeout=TIMEOUT, schedule=schedule)
    inputs = np.random.default_rng(1).integers(1 << 40, size=(size, size, 101))
    coll, in_place = algo["coll"], algo["inplace"] == "1"
    data = inputs[rank].copy()
    output = data if in_place else np.zeros_like(data)
    if coll == "allreduce":
        communicator.all_reduce(data, output)
        expected = inputs.sum(axis=0)
    elif coll == "alltoall":
        communicator.all_to_all(data, output)
        expected = inputs[:, rank]
    elif coll == "allgather":
        communicator.all_gather(data[rank], output)
        expected = inputs.diagonal().T
    else:
        output = output[rank]
        communicator.reduce_scatter(data, output)
        expected = inputs.sum(axis=0)[rank]
    np.testing.assert_array_equal(output, expected)
