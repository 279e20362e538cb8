"""Lets vLLM's own CUDA wheel serve on a CPU, with `cpu_worker` in place of its model runner."""

from typing import TYPE_CHECKING

from vllm.platforms.cpu import CpuPlatform

# vLLM loads its platform while it is still importing this module.
if TYPE_CHECKING:
    from vllm.config import VllmConfig


class Platform(CpuPlatform):
    @classmethod
    def import_kernels(cls) -> None:
        """The wheel has kernels only for GPUs."""

    @classmethod
    def update_block_size_for_backend(cls, config: "VllmConfig") -> None:
        """The worker has no paged cache."""

    @classmethod
    def check_and_update_config(cls, config: "VllmConfig") -> None:
        config.parallel_config.worker_cls = "cpu_worker.Worker"
        config.scheduler_config.async_scheduling = False
