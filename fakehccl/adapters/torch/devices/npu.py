"""A stand-in for Huawei's torch_npu, and the `torch.npu` that it adds."""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist

from collectives.adapters.torch import private
from fakehccl.adapters.imports import is_asked_by_user
from fakehccl.adapters.torch.devices import borders, moves, queries
from fakehccl.adapters.torch.devices.callers import Function, is_outsider, module_of
from fakehccl.adapters.torch.devices.places import HOST, place_of
from fakehccl.adapters.torch.devices.pretence import pretence

__tracebackhide__ = True

_PACKAGE = "torch_npu"
_TRANSFER = "torch_npu.contrib.transfer_to_npu"
_SETTINGS = ("set_compile_mode", "set_option", "set_autocast_enabled")
_OPTIMISERS = ("SGD", "Adam", "AdamW", "Adadelta", "RMSprop")


def _for_outsiders(served: Function, truth: object) -> Function:
    def ask() -> Any:
        is_told = pretence.has("npu") and is_outsider(module_of(sys._getframe(1)))
        return served() if is_told else truth

    return ask


def _seed(seed: int) -> None:
    if is_outsider(module_of(sys._getframe(1))):
        pretence.seed_later(int(seed))


def _lacking(module: str) -> Function:
    """Libraries import such names on any Ascend machine, so only a call is refused."""

    def attribute(name: str) -> Function:
        if name.startswith(("npu_", "_npu_", "Npu")) or (module != _PACKAGE and name[0] != "_"):
            return queries.refusal(f"{module}.{name}")
        raise AttributeError(f"fakehccl's stand-in for {module} has no {name!r}")

    return attribute


class _ProfilerName:
    """Arguments such as `ProfilerActivity.NPU` are evaluated before the call that is refused."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, name: str) -> _ProfilerName:
        if name.startswith("_") and name != "_ExperimentalConfig":
            raise AttributeError(f"fakehccl's stand-in for {self._name} has no {name!r}")
        return _ProfilerName(f"{self._name}.{name}")

    def __call__(self, *args: object, **kwargs: object) -> None:
        queries.refusal(self._name)()


class _Autocast(torch.autocast):
    def __init__(
        self, enabled: bool = True, dtype: torch.dtype = torch.float16, cache_enabled: bool = True
    ) -> None:
        super().__init__("npu", dtype, enabled, cache_enabled)


class _GradScaler(torch.amp.GradScaler):
    def __init__(self, *args: Any, dynamic: bool = True, **kwargs: Any) -> None:
        if not dynamic:
            queries.refusal("GradScaler(dynamic=False)")()
        super().__init__("npu", *args, **kwargs)


@functools.cache
def add_npu_to_torch() -> ModuleType:
    """This cannot be undone. When nothing is pretended, `torch.npu` says that it has no device."""
    npu, amp = ModuleType("torch.npu"), ModuleType("torch.npu.amp")
    vars(amp).update(
        autocast=_Autocast,
        GradScaler=_GradScaler,
        custom_fwd=functools.partial(torch.amp.custom_fwd, device_type="npu"),
        custom_bwd=functools.partial(torch.amp.custom_bwd, device_type="npu"),
    )
    vars(npu).update(
        queries.USES | queries.ASKS | queries.CONTEXTS | borders.legacy_tensor_types("npu"),
        **dict.fromkeys(_SETTINGS, lambda *args, **kwargs: None),
        amp=amp,
        is_available=_for_outsiders(lambda: True, False),
        is_initialized=_for_outsiders(lambda: True, False),
        device_count=_for_outsiders(pretence.count, 0),
        manual_seed_all=_seed,
        get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
        config=SimpleNamespace(allow_internal_format=False),
        matmul=SimpleNamespace(allow_hf32=False),
        conv=SimpleNamespace(allow_hf32=True),
        _is_in_bad_fork=lambda: False,
    )
    vars(npu)["random"] = npu
    sys.modules[amp.__name__] = amp
    private.register_device("npu", npu)
    dist.Backend.default_device_backend_map["npu"] = "hccl"
    vars(dist)["is_hccl_available"] = lambda: pretence.has("npu")
    additions = {
        (torch.Tensor, "npu"): moves.to_kind("npu"),
        (torch.Tensor, "is_npu"): property(lambda x: pretence.has("npu") and place_of(x) != HOST),
        (torch.nn.Module, "npu"): lambda module, device=None: module.to(
            "npu" if device is None else device
        ),
    }
    for (owner, name), value in additions.items():
        setattr(owner, name, value)
    return npu


def _contents(name: str) -> dict[str, Any] | None:
    if name == _PACKAGE:
        return {"__version__": torch.__version__.partition("+")[0], "__getattr__": _lacking(name)}
    if name == "torch_npu.optim":
        fused = {f"NpuFused{kind}": getattr(torch.optim, kind) for kind in _OPTIMISERS}
        return fused | {"__getattr__": _lacking(name)}
    if name == "torch_npu.profiler":
        return {"__getattr__": _ProfilerName(name).__getattr__}
    return {} if name in ("torch_npu.contrib", _TRANSFER) else None


class _Finder:
    """Before pretending has started, only the user's own code finds the package."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if not name.startswith(_PACKAGE) or _contents(name) is None:
            return None
        if not (pretence.has("npu") or (pretence.kind is None and is_asked_by_user())):
            return None
        return ModuleSpec(name, self, origin="fakehccl", is_package=True)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        pretence.use("npu")
        vars(module).update(_contents(module.__name__) or {})
        if module.__name__ == _TRANSFER:
            pretence.takes_cuda = True
        elif module.__name__ == _PACKAGE:
            npu = vars(module)["npu"] = add_npu_to_torch()
            sys.modules.update({"torch_npu.npu": npu, "torch_npu.npu.amp": npu.amp})
            for part in ("optim", "profiler"):
                __import__(f"{_PACKAGE}.{part}")


@contextmanager
def offering_torch_npu() -> Iterator[None]:
    finder = _Finder()
    sys.meta_path.insert(0, finder)
    try:
        yield
    finally:
        sys.meta_path[:] = [each for each in sys.meta_path if each is not finder]
        if getattr(getattr(sys.modules.get(_PACKAGE), "__spec__", None), "loader", None) is finder:
            for name in [name for name in sys.modules if name.partition(".")[0] == _PACKAGE]:
                del sys.modules[name]
