"""Compiles the fp8 kernels for an absent GPU, and prints the types that they move between threads.

python -m tests.kernels.compile_fp8 CAPABILITY
"""

import re
import sys

import torch
import triton

from dsv_train.kernels.fp8 import activation, activation_triton, cast, cast_triton
from tests.kernels.compile_ahead import AbsentGpu, only_compile


def print_moved(_function, kernel):
    print(*re.findall(r"convert_layout .*? tensor<(?:\d+x)+(\w+)", kernel.asm["ttgir"]))


def main():
    only_compile(print_moved)
    triton.runtime.driver.set_active(AbsentGpu(int(sys.argv[1])))
    x, one = torch.zeros(70, 48, dtype=torch.bfloat16), torch.ones(())
    for dtype, summed in (cast.FOR_VALUES, False), (cast.FOR_GRADIENTS, True):
        cast_triton.cast(x, one, *cast._empty_outputs(x, one, dtype, summed))
    for factor in None, x:
        activation_triton.forward(x, factor, one, one, x.to(cast.FOR_VALUES))
        outputs = activation._empty_gradients(x, x, factor)
        activation_triton.backward(x, x, factor, one, one, *outputs)


if __name__ == "__main__":
    main()
