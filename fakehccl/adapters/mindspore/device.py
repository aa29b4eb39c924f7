"""Serves a program's choice of Ascend on the CPU.

The program is told that it has its device. MindSpore's own Python code is told "CPU", since it
picks kernels by that answer, except where it builds a graph that will be compiled for Ascend.
"""

import functools
import inspect
import itertools
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import mindspore
from mindspore import Model, context, device_manager, nn
from mindspore._c_expression import DeviceManagerConf, ms_ctx_param
from mindspore.parallel._utils import _is_in_auto_parallel_mode

from collectives._calls import access
from fakehccl.adapters.mindspore.mode import Patch, mode
from fakehccl.hccl import state

_BUILD_GRAPHS = ("mindspore.nn.", "mindspore.ops.", "mindspore.mint.", "mindspore.train.amp")
_BUILD = Model._init
_CREATE_SYNC_BATCH_NORM = inspect.unwrap(nn.SyncBatchNorm.__init__)


def is_alone() -> bool:
    """Whether this is a lone rank or a dry run, which has no peers to get values from."""
    caller = state.current()
    return isinstance(caller, state.LoneRank) or access.is_dry(caller.world())


def _choose(target: str) -> bool:
    """Whether MindSpore is to use the CPU in place of `target`."""
    if target in ("Ascend", "CPU"):
        mode.device = target
    return target == "Ascend"


def _device_for(frame: FrameType | None, actual: str) -> str:
    while frame is not None and frame.f_globals is vars(context):
        frame = frame.f_back
    asker = str(frame and frame.f_globals.get("__name__"))
    if frame is not None and frame.f_code is _BUILD.__code__:  # it only checks the name
        return "Ascend" if mode.compiles or mode.device == "Ascend" else actual
    if frame is not None and frame.f_code is _CREATE_SYNC_BATCH_NORM.__code__:
        return "Ascend"  # it takes the world group's name from the device, and has none for the CPU
    if not asker.startswith("mindspore."):
        return "Ascend" if mode.device == "Ascend" else actual
    if actual == "CPU" and mode.compiles and asker.startswith(_BUILD_GRAPHS):
        is_for_ascend = _is_in_auto_parallel_mode() or (mode.device == "Ascend" and is_alone())
        return "Ascend" if is_for_ascend else actual
    return actual


class _DeviceChoice:
    """Takes the place of MindSpore's record of `set_device`, which could not be changed again."""

    def __init__(self) -> None:
        self._number = 0

    def get_instance(self) -> "_DeviceChoice":
        return self

    def is_device_enable(self) -> bool:
        return False

    def get_device_context(self, target: str) -> None:
        """Lets a program choose a device even after kernels have run on the CPU."""

    def set_device(self, target: str, number: int, is_default: bool) -> None:
        self._number = number

    def get_device_target(self) -> str:
        return mode.device

    def get_device_id(self) -> int:
        return self._number

    def __getattr__(self, name: str) -> Any:
        return getattr(DeviceManagerConf.get_instance(), name)


def _data_sink(
    fn: Callable[..., Any],
    dataset: Any,
    sink_size: int = 1,
    jit_config: object = None,
    input_signature: object = None,
) -> Callable[[], Any]:
    """Each call feeds `fn` the next `sink_size` batches, and gives its last result."""
    if sink_size <= 0:
        raise ValueError(f"sink_size must be positive, but got {sink_size}")
    batches = itertools.chain.from_iterable(itertools.repeat(dataset.create_tuple_iterator()))
    step = fn if jit_config is None else mindspore.jit(fn)
    return lambda: [step(*next(batches)) for _ in range(sink_size)][-1]


def _staying_on_the_cpu(move: Callable[..., Any]) -> Callable[..., Any]:
    def place(value: object) -> object:
        return "CPU" if isinstance(value, str) and value.startswith("Ascend") else value

    @functools.wraps(move)
    def method(tensor: Any, *args: object, **kwargs: object) -> Any:
        return move(tensor, *map(place, args), **{key: place(kwargs[key]) for key in kwargs})

    return method


def patches() -> Iterator[Patch]:
    get_param, preprocess = context._Context.get_param, Model._exec_preprocess
    devices = _DeviceChoice()

    def get_parameter(self: Any, parameter: Any) -> Any:
        value = get_param(self, parameter)
        is_target = parameter == ms_ctx_param.device_target
        return _device_for(sys._getframe(1), value) if is_target else value

    # The CPU has no queue to sink a dataset into. `Model.train` handles that itself.
    def build(
        model: Any, train: Any, valid: Any, sink_size: int, epoch: int, sink_mode: bool
    ) -> None:
        _BUILD(model, train, valid, sink_size, epoch, sink_mode=False)

    def open_dataset(
        model: Any, is_train: bool, dataset: Any, dataset_sink_mode: bool, **options: object
    ) -> Any:
        return preprocess(model, is_train, dataset, False, **options)

    for module in (mindspore, mindspore.train):
        yield module, "data_sink", _data_sink
    for name in ("to", "move_to"):
        yield mindspore.Tensor, name, _staying_on_the_cpu(getattr(mindspore.Tensor, name))
    yield Model, "_init", build
    yield Model, "_exec_preprocess", open_dataset
    yield context._Context, "get_param", get_parameter
    for module in (context, device_manager):
        yield module, "_need_reset_device_target_for_ps", _choose
    yield device_manager, "DeviceManagerConf", devices
    yield device_manager, "DeviceContextManager", devices
