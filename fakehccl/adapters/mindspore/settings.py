"""MindSpore's settings as plain values, to repeat them in a process that is not a fork."""

from dataclasses import dataclass
from importlib import import_module
from typing import Any

import mindspore as ms
from mindspore import context
from mindspore._c_expression import ms_ctx_param
from mindspore.dataset.core import config as dataset_config
from mindspore.parallel._auto_parallel_context import (
    _get_auto_parallel_context_func_map,
    auto_parallel_context,
)

from fakehccl.adapters.mindspore.mode import mode

seed: Any = import_module("mindspore.common.seed")  # a function has taken the module's name

# Each rank has its own device, and the mode has a copy in Python.
_NOT_COPIED = ("device_id", "device_target", "mode")
_ONLY_IF_SET = ("device_num", "global_rank", "parameter_broadcast", "full_batch")
_ALWAYS = (
    *("parallel_mode", "search_mode", "gradients_mean", "gradient_fp32_sync", "loss_repeated_mean"),
    *("pipeline_stages", "pipeline_result_broadcast", "enable_parallel_optimizer"),
    *("enable_alltoall", "force_fp32_communication"),
)


@dataclass(frozen=True)
class Settings:
    compiles: bool
    device: str
    execution_mode: int
    parameters: dict[str, Any]
    parallel: dict[str, Any]
    global_seed: int | None
    operator_seeds: dict[Any, int]
    dataset_seed: int
    generator: tuple[int, int]

    def apply(self) -> None:
        """Run no operator: the process may still have to fork."""
        handle = context._context()
        handle.set_mode(self.execution_mode)
        mode.compiles, mode.device = self.compiles, self.device
        for name, value in self.parameters.items():
            if handle.get_param(parameter := ms_ctx_param.__members__[name]) != value:
                handle.set_param(parameter, value)
        ms.set_auto_parallel_context(**self.parallel)
        # Not `set_seed`, which would rewind numpy's generator too.
        seed._GLOBAL_SEED, seed._KERNEL_SEED = self.global_seed, dict(self.operator_seeds)
        dataset_config._config.set_seed(self.dataset_seed)
        for parameter, value in zip(_generator_parameters(), self.generator, strict=True):
            parameter.asnumpy()[...] = value


def _generator_parameters() -> tuple[Any, Any]:
    return ms.default_generator._seed, ms.default_generator._offset


def current_settings() -> Settings:
    handle, parallel = context._context(), auto_parallel_context()
    chosen = [name for name in _ONLY_IF_SET if getattr(parallel, f"get_{name}_is_set")()]
    generator_seed, offset = (int(parameter.asnumpy()) for parameter in _generator_parameters())
    return Settings(
        compiles=mode.compiles,
        device=mode.device,
        execution_mode=handle.get_mode(),
        parameters={
            name: handle.get_param(parameter)
            for name, parameter in ms_ctx_param.__members__.items()
            if name not in _NOT_COPIED
        },
        parallel={
            name: _get_auto_parallel_context_func_map[name]() for name in (*_ALWAYS, *chosen)
        },
        global_seed=seed.get_seed(),
        operator_seeds=dict(seed._KERNEL_SEED),
        dataset_seed=dataset_config.get_seed(),
        generator=(generator_seed, offset),
    )
