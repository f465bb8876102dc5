"""bitsandbytes fetches no kernel from the Hub, whoever imports it."""

import os
import subprocess
import sys

from loopback import listening

PROGRAM = """
import ctypes, platform

import burnish

# It asks only on a CPU with AVX512-BF16 or a recent Mac, so this machine is made to look like both.
ctypes.CDLL.has_avx512bf16_cpu = lambda _: True
import kernels, torch
platform.mac_ver = lambda: ("26.0", ("", "", ""), "arm64")
from bitsandbytes.backends.cpu import ops
from bitsandbytes.backends.mps.ops import _get_kernel

assert ops.gemm_4bit_forward_kernel is None and _get_kernel() is None
"""


def test_importing_bitsandbytes_asks_the_hub_for_nothing_and_prints_nothing(tmp_path):
    with listening(lambda _: (404, {})) as hub:
        variables = {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path), "HF_HUB_OFFLINE": "0"}
        done = subprocess.run([sys.executable, "-c", PROGRAM], env=os.environ | variables, capture_output=True)
    assert [request.path for request in hub.requests] == []
    assert (done.returncode, done.stderr.decode()) == (0, "")
