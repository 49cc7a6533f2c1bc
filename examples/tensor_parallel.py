"""Decodes tokens with a small transformer whose layers are split over CPU ranks.

    torchrun --nproc-per-node 2 examples/tensor_parallel.py [--backend gloo]

Each rank holds some of every layer's attention heads and hidden units, so a token costs two
all-reduces a layer. The weights are random, and the same for any number of ranks.
"""

import argparse
import time

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import gelu, rms_norm, scaled_dot_product_attention

VOCABULARY, LAYERS, HEADS, HEAD_WIDTH = 1000, 6, 12, 32
WIDTH = HEADS * HEAD_WIDTH


def shard(inputs: int, outputs: int, dim: int) -> Tensor:
    """This rank's part of a weight matrix."""
    whole = torch.randn(inputs, outputs) / inputs**0.5
    return whole.chunk(dist.get_world_size(), dim)[dist.get_rank()].contiguous()


def summed(partial: Tensor) -> Tensor:
    dist.all_reduce(partial)
    return partial


class Layer:
    def __init__(self, longest: int) -> None:
        self.query_key_value = torch.cat([shard(WIDTH, WIDTH, 1) for _ in range(3)], 1)
        self.project = shard(WIDTH, WIDTH, 0)
        self.up, self.down = shard(WIDTH, 4 * WIDTH, 1), shard(4 * WIDTH, WIDTH, 0)
        self.cache = torch.empty(2, 1, HEADS // dist.get_world_size(), longest, HEAD_WIDTH)

    def __call__(self, x: Tensor, position: int) -> Tensor:
        heads = (rms_norm(x, [WIDTH]) @ self.query_key_value).view(3, 1, -1, 1, HEAD_WIDTH)
        self.cache[..., position : position + 1, :] = heads[1:]
        attended = scaled_dot_product_attention(heads[0], *self.cache[..., : position + 1, :])
        x = x + summed(attended.flatten() @ self.project)
        return x + summed(gelu(rms_norm(x, [WIDTH]) @ self.up) @ self.down)


@torch.inference_mode()  # type: ignore[untyped-decorator]
def decode(count: int) -> None:
    torch.manual_seed(0)
    embedding, positions = torch.randn(VOCABULARY, WIDTH), torch.randn(count, WIDTH)
    layers, head = [Layer(count) for _ in range(LAYERS)], torch.randn(WIDTH, VOCABULARY)

    tokens = [0]
    dist.barrier()
    began = time.perf_counter()
    for position in range(count):
        x = embedding[tokens[-1]] + positions[position]
        for layer in layers:
            x = layer(x, position)
        tokens.append(int((x @ head).argmax()))
    rate = count / (time.perf_counter() - began)
    if dist.get_rank() == 0:
        print(f"{dist.get_backend()}: {rate:.0f} tokens a second, starting {tokens[1:9]}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--backend", default="ringfence")
    parser.add_argument("--tokens", type=int, default=256)
    args = parser.parse_args()
    dist.init_process_group(args.backend)
    if HEADS % dist.get_world_size():
        parser.error(f"the number of ranks must divide {HEADS}")
    decode(args.tokens)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
