"""SGLang imports its GPU kernels even where it will use PyTorch's own, so it gets empty ones."""

import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import NoReturn


class Missing:
    """Any kernel. It can be imported, and fails by name if it is ever called."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __getattr__(self, member: str) -> "Missing":
        if member.startswith("__"):
            raise AttributeError(member)
        return Missing(f"{self.name}.{member}")

    def __call__(self, *arguments: object, **options: object) -> NoReturn:
        raise RuntimeError(f"the kernel {self.name} needs a GPU")


class EmptyKernels(MetaPathFinder, Loader):
    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        is_kernel = name.split(".")[0] == "sgl_kernel" or name == "torchvision._meta_registrations"
        return ModuleSpec(name, self, is_package=True) if is_kernel else None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = Missing(module.__name__).__getattr__


sys.meta_path.insert(0, EmptyKernels())
