"""Calls a user's loss for `Trainer.forward_backward_custom`. The arithmetic is the user's own."""

from collections.abc import Callable
from typing import Any

from treadle.base.errors import InputError, brief


def value_and_slopes(
    loss: Callable[[list[Any]], Any], logprobs: list[list[float]]
) -> tuple[float, list[list[float]]]:
    import torch

    with torch.inference_mode(False), torch.enable_grad():
        leaves = [torch.tensor(own, dtype=torch.float32, requires_grad=True) for own in logprobs]
        value = loss(list(leaves))
        if not isinstance(value, torch.Tensor):
            raise InputError(f"the loss should return a torch scalar, not {brief(value)}")
        if value.numel() != 1:
            raise InputError(f"the loss should return a scalar, not the shape {tuple(value.shape)}")
        if not value.isfinite():
            raise InputError(f"the loss returned {value.item()}")
        if not value.requires_grad:
            raise InputError("the loss returned a value that does not depend on the log-probs")
        value.backward()
    slopes = [[0.0] * len(leaf) if leaf.grad is None else leaf.grad.tolist() for leaf in leaves]
    return value.item(), slopes
