"""The work that PyTorch does. On a GPU its batch norm calls cuDNN where cuDNN supports the case."""

from collections.abc import Callable
from typing import Any

LAYOUTS = ("PyTorch, NCHW", "PyTorch, NHWC")


def layer(
    layout: str, shape: tuple[int, ...], dtype: str, device: str = "cpu", calls: int = 1
) -> Callable[[], Any]:
    """A builder for the timer: forward and backward of one layer. `shape` has features last."""
    import torch  # only this contender's process should start PyTorch's threads

    def draw() -> Any:
        values = torch.randn(shape, dtype=getattr(torch, dtype), device=device).movedim(-1, 1)
        return values.contiguous() if layout.endswith("NCHW") else values

    kind = torch.nn.BatchNorm2d if len(shape) == 4 else torch.nn.BatchNorm1d
    norm, x, dy = kind(shape[-1], device=device), draw().requires_grad_(), draw()

    def work() -> None:
        for _ in range(calls):
            torch.autograd.grad(norm(x), (x, norm.weight, norm.bias), dy)
        if device == "cuda":
            torch.cuda.synchronize()

    return work
