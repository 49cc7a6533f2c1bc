"""The scripts that `ringfence replay --minimize` writes, run as a maintainer would run them."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import ranks
import torch
import torch.distributed as dist

RINGFENCE = Path(sys.executable).parent / "ringfence"


def uneven_blocks(rank):
    splits = [37 if rank == 1 else 21] * 3
    dist.all_to_all_single(torch.zeros(sum(splits)), torch.zeros(sum(splits)), splits, splits)


def another_collective(rank):
    data = torch.zeros(4, dtype=torch.bfloat16)
    if rank == 2:
        dist.all_gather([data.clone() for _ in range(3)], data, async_op=True).wait()
    else:
        dist.reduce(data, 1, dist.ReduceOp.MAX)


def failing_job(rank, size, folder, fault):
    os.environ["RINGFENCE_RECORD"] = str(folder)
    dist.init_process_group("ringfence", f"file://{folder}/store", rank=rank, world_size=size)
    for _ in range(100):
        dist.all_reduce(torch.zeros(8))
    with pytest.raises(RuntimeError):
        fault(rank)


def run(*command):
    return subprocess.run(command, capture_output=True, text=True, timeout=ranks.PATIENCE)


@pytest.mark.parametrize(
    ("fault", "words"),
    [(uneven_blocks, "which expects"), (another_collective, "called all_gather(")],
)
def test_the_script_fails_and_its_control_passes(tmp_path, fault, words):
    ranks.run(3, failing_job, tmp_path, fault)
    replay = run(RINGFENCE, "replay", tmp_path, "--minimize", "--format", "json")
    smallest = json.loads(replay.stdout)["minimized"]
    assert (smallest["calls"], smallest["ranks"]) == (1, 2)

    script = run(sys.executable, smallest["script"])
    assert script.returncode == 1
    assert words in script.stderr
    control = run(sys.executable, smallest["control"])
    assert control.returncode == 0, control.stderr
