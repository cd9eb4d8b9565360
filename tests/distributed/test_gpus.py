"""Why torch cannot use a GPU. torch's own answers are replaced, so that no hardware is needed."""

import warnings

import pytest
import torch

from gpan.distributed.resources import gpu_problem


def old_driver():
    warnings.warn("The NVIDIA driver on your system is too old (Triggered internally at x.cpp)", stacklevel=1)
    return False


@pytest.mark.parametrize(
    ("cuda", "is_available", "capability", "problem"),
    [
        (None, lambda: False, None, "was built without CUDA"),
        ("13.0", old_driver, None, "cannot start CUDA 13.0 (The NVIDIA driver on your system is too old)"),
        ("13.0", lambda: False, None, "cannot start CUDA 13.0 (no device is visible)"),
        ("13.0", lambda: True, (7, 0), "needs compute capability 7.5, and the GPU has 7.0"),
        ("13.0", lambda: True, (7, 5), None),
        ("13.0", lambda: True, (12, 1), None),
    ],
)
def test_the_reason_is_named(monkeypatch, cuda, is_available, capability, problem):
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setattr(torch.cuda, "is_available", is_available)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_90a", "sm_120", "compute_120"])
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    assert gpu_problem() == (problem and f"torch {torch.__version__} {problem}")
