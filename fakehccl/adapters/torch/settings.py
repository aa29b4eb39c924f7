"""PyTorch's process-wide settings, to put back after a test or to repeat in another process."""

import torch


class TorchSettings:
    def __init__(self) -> None:
        attention = torch.backends.cuda  # the CPU's kernels obey these switches too
        self._dtype, self._device = torch.get_default_dtype(), torch.get_default_device()
        self._grad = torch.is_grad_enabled()
        self._determinism = torch.get_deterministic_debug_mode()
        self._anomalies = torch.is_anomaly_enabled(), torch.is_anomaly_check_nan_enabled()
        self._attention = attention.flash_sdp_enabled(), attention.math_sdp_enabled()  # type: ignore[no-untyped-call]

    def apply(self) -> None:
        """Some setters warn or import, so those are called only for a change."""
        torch.set_default_dtype(self._dtype)
        if torch.get_default_device() != self._device:
            torch.set_default_device(None if self._device.type == "cpu" else self._device)
        torch.set_grad_enabled(self._grad)
        if torch.get_deterministic_debug_mode() != self._determinism:
            torch.set_deterministic_debug_mode(self._determinism)
        torch.set_anomaly_enabled(*self._anomalies)
        torch.backends.cuda.enable_flash_sdp(self._attention[0])
        torch.backends.cuda.enable_math_sdp(self._attention[1])
