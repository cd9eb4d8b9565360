"""Whether torch can use this machine's GPUs. Ray counts every GPU that the driver lists."""

import re
import warnings

import torch


def gpu_problem() -> str | None:
    """Why torch cannot train on a GPU here, or None if it can. It allocates nothing on the GPU."""
    with warnings.catch_warnings(record=True) as caught:  # torch gives an old driver's details as a warning
        warnings.simplefilter("always")
        is_available = torch.cuda.is_available()
    if not is_available:
        if not (torch.version.cuda or torch.version.hip):
            return f"torch {torch.__version__} was built without CUDA"
        cause = str(caught[0].message).partition(" (Triggered")[0] if caught else "no device is visible"
        return f"torch {torch.__version__} cannot start CUDA {torch.version.cuda} ({cause})"
    built_for = [
        int(found[1]) for arch in torch.cuda.get_arch_list() if (found := re.match(r"sm_(\d+)", arch))
    ]
    for device in range(torch.cuda.device_count()) if built_for else ():
        major, minor = torch.cuda.get_device_capability(device)
        if 10 * major + minor < min(built_for):
            return (
                f"torch {torch.__version__} needs compute capability {min(built_for) / 10:.1f}, "
                f"and the GPU has {major}.{minor}"
            )
    return None
