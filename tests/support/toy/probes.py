"""A plugin whose kinds report how they were launched. Importing it gives torch a pretended CUDA."""

import os
import time
from functools import cache
from typing import ClassVar

import psutil
import torch

from burnish import plugins
from burnish.kinds.stage import Product, Result, Stage


@cache
def gpus():
    """Read the variable once, as CUDA does when it starts."""
    return list(filter(None, os.environ.get("CUDA_VISIBLE_DEVICES", "GPU-a,GPU-b").split(",")))


torch._C._cuda_getDeviceCount = lambda: len(gpus())
torch.cuda.is_available = lambda: bool(gpus())
if "PROBE_STARTS_CUDA" in os.environ:
    gpus()


@plugins.kind("probe")
class Probe(Stage):
    uses_device: ClassVar[bool] = True
    shares_work: ClassVar[bool] = True

    exit_status: int | None = None  # of the last rank

    def product(self):
        return Product.files

    def warm_up(self):
        gpus()  # as an import of bitsandbytes does

    def run(self, context):
        context.world.wait()
        if self.exit_status is not None:
            if context.world.rank == context.world.size - 1:
                os._exit(self.exit_status)
            time.sleep(600)  # as if in a collective of NCCL's, which does not notice a dead peer
        sockets = psutil.Process().net_connections()
        own = {
            "pid": os.getpid(),
            "gpus": gpus(),
            "folder": str(psutil.Process().cwd()),
            "variables": sorted({"RANK", "LOCAL_RANK", "WORLD_SIZE"} & os.environ.keys()),
            "listens_at": sorted({one.laddr.ip for one in sockets if one.status == psutil.CONN_LISTEN}),
        }
        return Result({"ranks": context.world.gather(own)})


@plugins.kind("lone-probe")
class LoneProbe(Probe):
    shares_work: ClassVar[bool] = False
