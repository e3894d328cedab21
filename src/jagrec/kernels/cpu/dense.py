"""Launch the kernels of dense layers and of the dot interaction, on contiguous float32."""

from torch import Tensor

from jagrec.kernels.cpu.gradients import BLOCK_ROWS, gradient_driver
from jagrec.kernels.cpu.interaction import backward_driver, forward_driver
from jagrec.kernels.cpu.threads import count_workers

__all__ = ["BLOCK_ROWS", "finish_gradient", "interact", "spread"]
_TASKS_PER_WORKER = 4


def finish_gradient(
    gradient: Tensor, output: Tensor, masked: Tensor, transposed: Tensor, sums: Tensor
) -> None:
    (blocks, width), workers = sums.shape, count_workers(gradient.nbytes)
    gradient_driver().complete(blocks, workers, gradient, output, masked, transposed, sums, width)


def interact(dense: Tensor, sparse: Tensor, out: Tensor) -> None:
    forward_driver(sparse.size(2)).complete(*_division(sparse), dense, sparse, out, sparse.size(1))


def spread(dense: Tensor, sparse: Tensor, *gradients: Tensor) -> None:
    """From the output's gradient to those of `dense` and `sparse`."""
    driver = backward_driver(sparse.size(2))
    driver.complete(*_division(sparse), dense, sparse, *gradients, sparse.size(1))


def _division(sparse: Tensor) -> tuple[int, int]:
    """Tasks and workers. Each vector is read once for every other one, but from L1."""
    workers = count_workers(sparse.nbytes * (sparse.size(1) + 3) // 4)
    return workers * _TASKS_PER_WORKER, workers
