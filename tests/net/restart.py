"""Trains under torchrun, loses the last rank midway, and resumes from a checkpoint.

Rank 0 prints the final loss. With no argument nothing is lost, which gives the loss to expect.
"""

import os
import signal
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

STEPS, FATAL_STEP = 20, 8

checkpoint = Path(sys.argv[1]) if sys.argv[1:] else None
dist.init_process_group("ringfence")
rank, last = dist.get_rank(), dist.get_world_size() - 1

torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(64, 256), torch.nn.Tanh(), torch.nn.Linear(256, 1))
first = 0
if checkpoint and checkpoint.exists():
    first, weights = torch.load(checkpoint)
    model.load_state_dict(weights)
replica = DistributedDataParallel(model)
optimizer = torch.optim.SGD(replica.parameters(), lr=0.05)

for step in range(first, STEPS):
    if checkpoint and first == 0 and step == FATAL_STEP:
        if rank == 0:
            torch.save((step, model.state_dict()), checkpoint)
        dist.barrier()
        if rank == last:
            os.kill(os.getpid(), signal.SIGKILL)
    batch = torch.randn(32, 64, generator=torch.Generator().manual_seed(100 * step + rank))
    optimizer.zero_grad()
    loss = (replica(batch)[:, 0] - batch[:, :4].sum(1)).square().mean()
    loss.backward()
    optimizer.step()

loss = loss.detach()
dist.all_reduce(loss, dist.ReduceOp.AVG)
if rank == 0:
    print(f"from step {first}: loss {loss.item()!r}")
dist.destroy_process_group()
