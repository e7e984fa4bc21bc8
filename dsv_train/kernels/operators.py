"""Operators that cost the host little. A block calls dozens, and a short clip waits for them."""

from collections.abc import Callable
from typing import Any

import torch


def define_operator(
    name: str, function: Callable[..., Any], fake: Callable[..., Any], mutates: tuple[str, ...] = ()
) -> Any:
    """As `torch.library.custom_op`, without its layers of Python for autograd and for checks.

    So the results must not alias the arguments, and they have no gradient.
    """
    qualified = f"dsv_train::{name}"
    torch.library.define(qualified, torch.library.infer_schema(function, mutates_args=mutates))
    torch.library.impl(qualified, "default", function)
    torch.library.register_fake(qualified, fake)
    return getattr(torch.ops.dsv_train, name).default
