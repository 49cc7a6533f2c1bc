"""The values that pass between the package and its extension module."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

# Makes the exception for a message, the kind of error and the ranks at fault.
ErrorFactory: TypeAlias = Callable[[str, str, Sequence[int]], BaseException]
# One call: its name, input, output, operator or factor, root or peer, and tag. The input and the
# output are each an array, a list of arrays or None. What the call does not use is ignored.
Arguments: TypeAlias = tuple[str, Any, Any, Any, int | None, int]
# An all-reduce that ends in a norm: its input, residual, weight and epsilon.
NormArguments: TypeAlias = tuple[Any, Any, Any, float]
# Stands for calls on a GPU on which processes take turns.
Mark: TypeAlias = tuple[int, int]
