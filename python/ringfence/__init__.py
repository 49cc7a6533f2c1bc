"""Verified collective communication.

Importing this package registers the `torch.distributed` backend `"ringfence"`. `Communicator`
offers the same collectives on NumPy and other DLPack arrays, without PyTorch.
"""

import sys

from ringfence import _torch
from ringfence._communicator import Communicator, unique_id
from ringfence._errors import ArgumentError, Error
from ringfence._native import __version__
from ringfence._shared import shared_zeros

__all__ = ["ArgumentError", "Communicator", "Error", "__version__", "shared_zeros", "unique_id"]

# PyTorch takes seconds to import. If it comes later, it finds the backend by its entry point.
if sys.modules.get("torch") is not None:
    _torch.register()
