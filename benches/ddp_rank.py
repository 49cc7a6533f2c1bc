"""One rank's part in timing DDP on ResNet-50 with each backend named, in turns, on one GPU."""

import sys
import time
from collections.abc import Callable
from statistics import median

import torch
import torch.distributed as dist
from torchvision.models import resnet50

BATCH, STEPS, ROUNDS = 16, 20, 5


def trainer(backend: str) -> Callable[[], float]:
    """Gives a function that trains for a while, and returns the milliseconds of a step."""
    group = dist.new_group(backend=backend)
    model = torch.nn.parallel.DistributedDataParallel(resnet50().cuda(), process_group=group)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    images, labels = torch.randn(BATCH, 3, 224, 224).cuda(), torch.arange(BATCH).cuda()

    def train() -> float:
        dist.barrier()
        began = time.perf_counter()
        for _ in range(STEPS):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(images), labels).backward()
            optimizer.step()
        torch.cuda.synchronize()
        return (time.perf_counter() - began) / STEPS * 1e3

    train()
    return train


def main() -> None:
    dist.init_process_group("gloo")
    backends = sys.argv[1:]
    trainers = [trainer(backend) for backend in backends]
    rounds = [[train() for train in trainers] for _ in range(ROUNDS)]
    for backend, times in zip(backends, zip(*rounds, strict=True), strict=True):
        if dist.get_rank() == 0:
            print(backend, median(times))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
