"""Trains a torchvision ResNet on made-up images with DistributedDataParallel.

torchrun --nproc-per-node 2 examples/ddp.py
python examples/ddp.py --spawn 2
"""

import argparse
import os
import tempfile

import torch
import torch.distributed as dist
import torchvision
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

CLASSES = 10


def train(epochs: int, local_rank: int) -> None:
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", local_rank % torch.cuda.device_count())
        torch.cuda.set_device(device)

    to_tensor = torchvision.transforms.ToTensor()
    images = torchvision.datasets.FakeData(96, (3, 32, 32), CLASSES, to_tensor)
    sampler = DistributedSampler(images)
    loader = DataLoader(images, batch_size=16, sampler=sampler)
    model = DistributedDataParallel(torchvision.models.resnet18(num_classes=CLASSES).to(device))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)

    for epoch in range(epochs):
        sampler.set_epoch(epoch)
        mean_loss = torch.zeros((), device=device)
        for batch, labels in loader:
            optimizer.zero_grad()
            loss = torch.nn.functional.cross_entropy(model(batch.to(device)), labels.to(device))
            loss.backward()
            optimizer.step()
            mean_loss += loss.detach() / len(loader)
        dist.all_reduce(mean_loss, dist.ReduceOp.AVG)
        if dist.get_rank() == 0:
            print(f"epoch {epoch}: loss {mean_loss:.3f} over {dist.get_world_size()} ranks")
    dist.destroy_process_group()


def spawned(rank: int, ranks: int, store: str, epochs: int) -> None:
    torch.set_num_threads(max(1, torch.get_num_threads() // ranks))
    dist.init_process_group("ringfence", store, rank=rank, world_size=ranks)
    train(epochs, rank)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--spawn", type=int, metavar="RANKS", help="start the ranks from here")
    parser.add_argument("--epochs", type=int, default=3)
    args = parser.parse_args()
    if args.spawn:
        with tempfile.TemporaryDirectory() as folder:
            arguments = args.spawn, f"file://{folder}/store", args.epochs
            torch.multiprocessing.spawn(spawned, arguments, nprocs=args.spawn)
    elif "LOCAL_RANK" in os.environ:
        dist.init_process_group("ringfence")
        train(args.epochs, int(os.environ["LOCAL_RANK"]))
    else:
        parser.error("run it under torchrun, or pass --spawn")


if __name__ == "__main__":
    main()
