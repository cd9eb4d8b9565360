"""Pads a batch's tensors to one of a few sizes.

oneDNN compiles a kernel for each new shape of a product, and a CUDA graph holds for one shape alone.
"""

from torch import Tensor

SIZE_BITS = 4
"""A size has so many leading bits, which adds about a twentieth to it."""
MIN_MULTIPLE = 32
SPARE_EXAMPLES = 8
"""Past the fixed size of a batch, so that there is always one to own the further clicks."""


def fixed_size(count: int) -> int:
    """The next of the few sizes. It depends on no earlier batch, so a resumed run pads alike."""
    multiple = max(MIN_MULTIPLE, 1 << max(0, count.bit_length() - SIZE_BITS))
    return -(-count // multiple) * multiple


def padded(rows: Tensor, size: int, fill: float | Tensor = 0) -> Tensor:
    """[n, ...] -> [size, ...], where the further rows are `fill`."""
    longer = rows.new_empty(size, *rows.shape[1:])
    longer[: len(rows)], longer[len(rows) :] = rows, fill
    return longer
