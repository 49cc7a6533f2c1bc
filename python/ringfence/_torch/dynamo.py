"""Lets `torch.compile` see our groups as process groups, on releases that check the exact type."""

import functools
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

_MODULE = "torch._dynamo.variables.distributed"


@functools.cache
def install(group_type: type) -> None:
    """Dynamo takes a second to import, so the change waits until something else imports it."""
    if _MODULE in sys.modules:
        _admit(group_type, sys.modules[_MODULE])
    else:
        sys.meta_path.insert(0, _AdmitOnImport(group_type))


def _admit(group_type: type, module: ModuleType) -> None:
    variable: Any = getattr(module, "ProcessGroupVariable", None)
    if theirs := getattr(variable, "is_process_group", None):
        variable.is_process_group = staticmethod(
            lambda value: type(value) is group_type or theirs(value)
        )


class _AdmitOnImport:
    def __init__(self, group_type: type) -> None:
        self._group_type = group_type

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path, target) if name == _MODULE else None
        if spec is not None:
            loader: Any = spec.loader
            execute = loader.exec_module

            def execute_and_admit(module: ModuleType) -> None:
                execute(module)
                _admit(self._group_type, module)

            loader.exec_module = execute_and_admit
        return spec
