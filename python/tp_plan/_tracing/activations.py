"""The graph's activation functions, by which a curve is recognised however it was written."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

PROBE = torch.tensor([-30, -9, -3, -1.7, -0.6, -0.01, 0.3, 1.1, 2.7, 5, 12, 1e3], device="cpu")

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": torch.relu,
    "squared_relu": lambda x: torch.relu(x) ** 2,
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "silu": functional.silu,
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
}


def activation_through(values: Tensor) -> str | None:
    """The function that has these values at PROBE."""
    for name, function in ACTIVATIONS.items():
        if torch.allclose(values, function(PROBE), rtol=2e-6, atol=2e-6):
            return name
    return None
