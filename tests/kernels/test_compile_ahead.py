import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")

# Bytes of shared memory for one program. 86 stands for the smallest GPUs that we support.
SHARED_LIMITS = {"90": 227 * 1024, "86": 99 * 1024}

# Capability, type, head size, group size, tile size.
COMMON = (
    "90,bfloat16,128,128,64",
    "90,bfloat16,128,32,1",
    "86,bfloat16,128,128,64",
)
RARE = (
    "90,bfloat16,32,128,64",
    "90,bfloat16,64,128,64",
    "90,bfloat16,96,128,64",
    "90,bfloat16,256,128,64",
    "90,float16,128,128,128",
    "90,bfloat16,128,128,1",
    "90,bfloat16,128,128,32",
    "90,bfloat16,128,32,128",
    "90,bfloat16,256,8,1",
    "90,float32,128,128,64",
    "86,bfloat16,128,32,1",
    "86,bfloat16,128,128,1",
    "86,bfloat16,256,128,64",
    "86,bfloat16,256,32,1",
    "86,float32,128,128,64",
    "86,float32,128,32,1",
    "86,float32,256,128,256",
)


def printed_by(script, *arguments):
    result = subprocess.run(
        [sys.executable, "-m", f"tests.kernels.{script}", *arguments],
        cwd=Path(__file__).parents[2],
        env={**os.environ, "TRITON_INTERPRET": "0"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


# Starting a process takes seconds, so the common cases share one.
@pytest.mark.parametrize(
    "cases",
    [COMMON, *(pytest.param((case,), marks=pytest.mark.slow) for case in RARE)],
    ids=["common", *RARE],
)
def test_shipped_settings_compile_and_fit(cases):
    compiled = json.loads(printed_by("compile_ahead", *cases))
    for case in cases:
        print("Checking", case)
        check_kernels(case, *zip(*compiled[case], strict=True))


def check_kernels(case, modules, shared, hashes):
    capability, dtype, *sizes = case.split(",")
    head_size, group_size, tile_size = map(int, sizes)
    assert max(shared) <= SHARED_LIMITS[capability]
    fits_hopper = dtype != "float32" and group_size == 128 and min(tile_size, head_size) >= 64
    assert any(".hopper." in name for name in modules) == (capability == "90" and fits_hopper)
    if tile_size > 1:
        # Another length, head count and budget run the very same binaries.
        assert hashes[: len(hashes) // 2] == hashes[len(hashes) // 2 :]


@pytest.mark.parametrize("capability", ["90", pytest.param("89", marks=pytest.mark.slow)])
def test_no_single_fp8_value_moves_between_threads(capability):
    """ptxas would corrupt a quarter of them, and only a GPU would show it."""
    moved = set(printed_by("compile_fp8", capability).split())
    assert moved
    assert moved <= {"bf16", "i16", "f32"}
