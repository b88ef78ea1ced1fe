"""What the kernels need to know of the processor that they are compiled for."""

import os
import platform

from llvmlite import binding

# These two variables are Numba's own way to compile for another processor than this one.
NAME = os.environ.get("NUMBA_CPU_NAME") or binding.get_host_cpu_name()
FEATURES = os.environ.get("NUMBA_CPU_FEATURES")
if FEATURES is None:
    FEATURES = "" if NAME == "generic" else binding.get_host_cpu_features().flatten()
IS_X86 = platform.machine() == "x86_64"


def has(feature: str) -> bool:
    return f"+{feature}" in str(FEATURES).split(",")


# A vector has LANES values of 32 bits. The registers can hold a tile of a product, which is
# TILE_ROWS by TILE_VECTORS of them, beside what is being multiplied.
LANES = 16 if has("avx512bw") else 8 if has("avx2") else 4
TILE_ROWS, TILE_VECTORS = (5, 2) if IS_X86 and LANES < 16 else (6, 4)
HAS_VNNI = has("avx512vnni" if LANES == 16 else "avxvnni")
# Without VNNI, neighbouring products of int8s are added in 16 bits. Those hold 255 * 128, so a
# column is rounded on a scale that keeps the sum of two neighbouring weights within 128 too.
SUMS_PAIRS_IN_INT16 = LANES >= 8 and not HAS_VNNI
# Either way, one factor must be unsigned, so a row's int8s are stored with this added.
ROW_OFFSET = 128 if HAS_VNNI or SUMS_PAIRS_IN_INT16 else 0
