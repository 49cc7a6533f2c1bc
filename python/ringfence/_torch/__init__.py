"""The torch.distributed backend.

This module loads at every `import torch`, so the rest waits for the first process group.
"""

from datetime import timedelta
from typing import Any

NAME = "ringfence"
DEVICE_TYPES = ("cpu", "cuda")
_OLDEST_TORCH = "2.11"


def register() -> None:
    import torch.distributed as dist

    if dist.is_available() and NAME not in dist.Backend.backend_list:
        dist.Backend.register_backend(NAME, _create, devices=list(DEVICE_TYPES))


def _create(store: Any, rank: int, size: int, timeout: timedelta) -> Any:
    import torch

    # The suffix lets that release's nightly builds pass.
    if torch.__version__ < f"{_OLDEST_TORCH}.dev0":
        raise RuntimeError(
            f"ringfence needs PyTorch {_OLDEST_TORCH} or newer, and this is {torch.__version__}"
        )

    from ringfence._torch.group import join

    return join(store, rank, size, timeout)
