"""Sees every operator that a thread calls: serves devices' names, and passes marks on."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.overrides import TorchFunctionMode

from collectives.adapters.torch import private
from fakehccl.adapters.torch.devices import moves
from fakehccl.adapters.torch.devices.callers import Function, is_outsider, module_of
from fakehccl.adapters.torch.devices.moves import Args, Kwargs
from fakehccl.adapters.torch.devices.places import (
    HOST,
    Place,
    mark,
    mark_if_new,
    name_of,
    place_of,
)
from fakehccl.adapters.torch.devices.pretence import pretence

__tracebackhide__ = True

# Many operators take indices or lengths from the CPU, so only these are known to refuse a mix.
_ON_ONE_DEVICE = """
    add sub rsub mul div true_divide floor_divide remainder pow eq ne lt le gt ge and or xor
    maximum minimum where lerp addcmul addcdiv masked_fill gather scatter scatter_add index_select
    matmul mm bmm mv dot addmm baddbmm einsum linear bilinear conv1d conv2d conv3d embedding
    conv_transpose1d conv_transpose2d conv_transpose3d cat concat stack batch_norm layer_norm
    group_norm rms_norm scaled_dot_product_attention multi_head_attention_forward cross_entropy
    nll_loss mse_loss l1_loss smooth_l1_loss kl_div binary_cross_entropy
    binary_cross_entropy_with_logits
    subtract multiply divide truediv floordiv rfloordiv rdiv mod rmod fmod rpow float_power atan2
    hypot logaddexp xlogy copysign max min fmax fmin less less_equal greater greater_equal not_equal
    logical_and logical_or logical_xor bitwise_and bitwise_or bitwise_xor linalg_matmul
    addmv addbmm inner outer vdot cross kron concatenate hstack vstack dstack column_stack
    embedding_bag instance_norm prelu dist cdist cosine_similarity pairwise_distance huber_loss
    soft_margin_loss multilabel_soft_margin_loss hinge_embedding_loss cosine_embedding_loss
    margin_ranking_loss triplet_margin_loss poisson_nll_loss
    isclose allclose lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell
"""
# Only integers may stay on the CPU in these: a packed sequence's batch sizes, or `dims`.
_TAKE_CPU_INTEGERS = {"lstm", "gru", "rnn_tanh", "rnn_relu", "tensordot"}
_CHECKED = {
    spelling
    for name in _ON_ONE_DEVICE.split()
    for spelling in (name, f"{name}_", f"__{name}__", f"__i{name}__")
} | {"equal", *_TAKE_CPU_INTEGERS}
_FROM_DATA = (torch.tensor, torch.as_tensor, torch.asarray)


class DeviceMode(TorchFunctionMode):
    def __torch_function__(
        self, func: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if is_compiling():
            return _call_on_cpu(func, args, kwargs)
        if (handler := _HANDLERS.get(func)) is not None:
            return handler(func, args, kwargs, module_of(sys._getframe(1)))
        if kwargs:
            if kwargs.get("pin_memory"):
                caller, kwargs = module_of(sys._getframe(1)), {**kwargs, "pin_memory": False}
                return moves.pinned(func(*args, **kwargs), caller)
            if kwargs.get("device") is not None:
                return moves.create(func, args, kwargs, module_of(sys._getframe(1)))
        if pretence.pending_seed is not None and _place_among(None, args, kwargs) != HOST:
            pretence.apply_seed()
        result = func(*args, **kwargs)
        if isinstance(result, Tensor):
            outputs: Any = (result,)
        elif isinstance(result, (tuple, list)) and result and isinstance(result[0], Tensor):
            outputs = result
        else:
            return result
        place = _place_among(func, args, kwargs)
        if place == HOST and not _inputs(func, args, kwargs):
            place = moves.default_place(module_of(sys._getframe(1)))
        if place is not None and not (args and result is args[0]):
            for output in outputs:
                if isinstance(output, Tensor):
                    mark_if_new(output, place)
        return result


private.never_compile_alone(DeviceMode.__torch_function__)


def _inputs(func: Any, args: Args, kwargs: Kwargs) -> list[Tensor]:
    found = []
    for value in (*args, *kwargs.values()) if kwargs else args:
        if isinstance(value, Tensor):
            found.append(value)
        elif type(value) in (list, tuple) and value and isinstance(value[0], Tensor):
            found += [] if func in _FROM_DATA else [v for v in value if isinstance(v, Tensor)]
    return found


def _place_among(func: Any, args: Args, kwargs: Kwargs) -> Place:
    """Where the result of an operator is. With no tensors to go by, that is the host."""
    inputs = _inputs(func, args, kwargs)
    if len(inputs) == 1:
        return place_of(inputs[0])
    places = [place_of(tensor) for tensor in inputs]
    devices = [place for place in places if place is not None and place != HOST]
    if not devices:
        return None if None in places else HOST
    if places.count(devices[0]) < len(places) and getattr(func, "__name__", "") in _CHECKED:
        for tensor, place in zip(inputs, places, strict=True):
            is_exempt = place == HOST and _may_stay_on_host(func.__name__, tensor)
            if place is not None and place != devices[0] and tensor.is_cpu and not is_exempt:
                raise RuntimeError(
                    f"Expected all tensors to be on the same device, but {func.__name__} got one "
                    f"on {name_of(devices[0])}, and one of shape {tuple(tensor.shape)} on "
                    f"{name_of(place)}; move it with .to(device)"
                )
    return devices[0]


def _may_stay_on_host(operator: str, tensor: Tensor) -> bool:
    if operator in _TAKE_CPU_INTEGERS:
        return tensor.dtype == torch.int64
    return operator != "equal" and (tensor.dim() == 0 or tensor.numel() == 0)


def _call_on_cpu(func: Any, args: Args, kwargs: Kwargs) -> Any:
    """What `torch.compile` traces. It must be plain, so compiled code has no marks or checks."""
    name = getattr(func, "__name__", "")
    if name in ("cuda", "pin_memory"):
        return args[0]
    if _is_device(kwargs.get("device")):
        kwargs = {**kwargs, "device": "cpu"}
    if name == "to" and len(args) > 1 and _is_device(args[1]):
        return args[0].to("cpu", *args[2:], **kwargs)
    return func(*args, **kwargs)


def _is_device(device: object) -> bool:
    name = device.type if isinstance(device, torch.device) else device
    return type(name) is int or (isinstance(name, str) and name.startswith(("cuda", "npu")))


def _may_move(caller: str) -> bool:
    """Told that a tensor is on the CPU, such a module skips its move to the device."""
    package, _, part = caller.partition("torch.distributed.")
    return not package and not part.startswith(("distributed_c10d", "utils", "checkpoint"))


def _query(answer: Callable[[torch.device], object]) -> Function:
    """A property or method that tells where a tensor is."""

    def handler(func: Function, args: Args, kwargs: Kwargs, caller: str) -> Any:
        tensor = args[0]
        if is_outsider(caller):
            if tensor.is_cpu and (place := place_of(tensor)) != HOST:
                return answer(pretence.guess() if place is None else pretence.device(place))
        elif _may_move(caller) and place_of(tensor) == HOST:
            mark(tensor, None)
        return func(*args, **kwargs)

    return handler


def _numpy(func: Function, args: Args, kwargs: Kwargs, caller: str) -> Any:
    place = place_of(args[0])
    if place is not None and place != HOST:
        if kwargs.get("force"):
            return func(args[0].clone(), **kwargs)
        if is_outsider(caller) or func is Tensor.__array__:
            raise TypeError(
                f"can't convert {name_of(place)} device type tensor to numpy. Use Tensor.cpu() to "
                "copy the tensor to host memory first."
            )
    return func(*args, **kwargs)


def _type(func: Function, args: Args, kwargs: Kwargs, caller: str) -> Any:
    """`Tensor.type`, which reads and takes names such as "torch.cuda.FloatTensor"."""
    tensor, wanted = args[0], args[1] if len(args) > 1 else kwargs.get("dtype")
    if wanted is None:
        is_on_device = is_outsider(caller) and tensor.is_cpu and place_of(tensor) != HOST
        return func(tensor).replace(
            "torch.", f"torch.{pretence.kind}." if is_on_device else "torch."
        )
    if isinstance(wanted, torch.dtype):
        return moves.to(Tensor.to, (tensor, wanted), {}, caller)
    name = wanted if isinstance(wanted, str) else f"{wanted.__module__}.{wanted.__name__}"
    _, *middle, last = name.split(".")
    if middle not in ([], ["cuda"], ["npu"]):
        return func(*args, **kwargs)
    return moves.to(
        Tensor.to, (tensor, *(middle or ["cpu"]), getattr(torch, last).dtype), {}, caller
    )


def _type_as(func: Function, args: Args, kwargs: Kwargs, caller: str) -> Any:
    return moves.to(Tensor.to, (args[0], args[1] if len(args) > 1 else kwargs["other"]), {}, caller)


def _device(func: Function, args: Args, kwargs: Kwargs, caller: str) -> Any:
    """`torch.device`, to which a bare index means the machine's accelerator."""
    if len(args) == 1 and type(args[0]) is int:
        return func(pretence.kind, args[0])
    if len(args) == 1 and isinstance(args[0], torch.device):
        return args[0]  # some are known by identity
    if pretence.takes_cuda and args and isinstance(args[0], str):
        args = (args[0].replace("cuda", "npu"), *args[1:])
    return func(*args, **kwargs)


def _gradients(func: Function, args: Args, kwargs: Kwargs, caller: str) -> Any:
    """`autograd.grad`. Each gradient is where its own input is."""
    results = func(*args, **kwargs)
    if isinstance(results, tuple) and isinstance(args[1], tuple):
        for result, source in zip(results, args[1], strict=False):
            if isinstance(result, Tensor) and isinstance(source, Tensor):
                mark_if_new(result, place_of(source))
    return results


def _comparison(func: Function, args: Args, kwargs: Kwargs, caller: str) -> Any:
    """`equal`, `allclose` and `isclose`.

    Torch's own callers first move tensors whose devices differ. They see only the CPU here and
    skip that move, so their calls are not checked.
    """
    result = func(*args, **kwargs)
    place = _place_among(func if is_outsider(caller) else None, args, kwargs)
    if isinstance(result, Tensor) and place is not None:
        mark_if_new(result, place)
    return result


def _packing(func: Function, args: Args, kwargs: Kwargs, caller: str) -> Any:
    """Packing a sequence, or padding it again. Its batch sizes or lengths stay on the CPU."""
    data, counts = result = func(*args, **kwargs)
    mark_if_new(data, place_of(_inputs(func, args, kwargs)[0]))
    mark_if_new(counts, HOST)
    return result


def _index_select(func: Function, args: Args, kwargs: Kwargs, caller: str) -> Any:
    """Packing sorts a batch by indices that it has moved to the batch's own device."""
    result = func(*args, **kwargs)
    is_sorting = caller == "torch.nn.utils.rnn"
    place = place_of(args[0]) if is_sorting else _place_among(func, args, kwargs)
    if place is not None:
        mark_if_new(result, place)
    return result


def _getter(name: str) -> Any:
    return getattr(Tensor, name).__get__


_HANDLERS: dict[Any, Function] = {
    Tensor.to: moves.to,
    Tensor.cuda: moves.cuda,
    Tensor.cpu: moves.cpu,
    Tensor.type: _type,
    Tensor.type_as: _type_as,
    Tensor.pin_memory: moves.pin_memory,
    Tensor.is_pinned: moves.is_pinned,
    Tensor.record_stream: lambda *details: None,
    Tensor.index_select: _index_select,
    Tensor.numpy: _numpy,
    Tensor.__array__: _numpy,
    Tensor.get_device: _query(lambda device: device.index),
    _getter("device"): _query(lambda device: device),
    _getter("is_cuda"): _query(lambda device: pretence.has("cuda")),
    _getter("is_cpu"): _query(lambda device: False),
    torch.device: _device,
    torch.autograd.grad: _gradients,
    **{
        getattr(owner, name): _comparison
        for owner in (torch, Tensor)
        for name in ("equal", "allclose", "isclose")
    },
    private.Name("torch", "_pack_padded_sequence").get(): _packing,
    private.Name("torch", "_pad_packed_sequence").get(): _packing,
    private.parse_to.get(): moves.parse_to,
}
_MODE = DeviceMode()
_thread = threading.local()


def enter_on_this_thread() -> None:
    """Enter the mode permanently, beneath the program's own modes, which keep their order."""
    if not getattr(_thread, "has_entered", False):
        _thread.has_entered = True
        private.set_function_modes(lambda modes: [_MODE, *modes])


@contextmanager
def seeing_operators() -> Iterator[None]:
    """Apply the mode on this thread, on those that start later, and in backward passes."""
    run_backward, run_thread = private.run_backward.get(), _run_thread.get()

    def backward(*args: Any, **kwargs: Any) -> Any:
        # Torch takes a mode off while it handles a call, and `backward` is one.
        with nullcontext() if _MODE in private.function_modes() else _MODE:
            return run_backward(*args, **kwargs)

    def thread(self: threading.Thread) -> None:
        enter_on_this_thread()
        try:
            run_thread(self)
        finally:
            _leave_on_this_thread()  # or C++ would drop the mode as the thread dies, with no GIL

    with private.run_backward.replaced(backward), _run_thread.replaced(thread):
        enter_on_this_thread()
        try:
            yield
        finally:
            _leave_on_this_thread()


def _leave_on_this_thread() -> None:
    _thread.has_entered = False
    private.set_function_modes(lambda modes: [mode for mode in modes if mode is not _MODE])


_run_thread = private.Name("threading", "Thread._bootstrap_inner")
