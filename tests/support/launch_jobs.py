"""Launch a kind of `toy/probes.py`. Run this in a process of its own, since it changes torch and the environment."""

import os
import shutil
import signal
import tempfile

from stage_runs import ROOT, context

from burnish.recipe.spec import Spec
from burnish.runner.launch import devices
from burnish.runner.launch.launch import launch


def probe_spec(folder, kind="probe", settings=None):
    """Copy the plugin into the folder, and return a spec of one of its kinds."""
    shutil.copy(ROOT / "tests" / "support" / "toy" / "probes.py", folder)
    names = dict.fromkeys(("recipe", "stage", "step", "folder", "kind"), kind)
    return Spec(format=1, revision=1, settings=settings or {}, plugins={"probes.py": None}, **names)


def launch_probe(_, folder, kind="probe", settings=None, resources=None, variables=None, gpus=("GPU-a", "GPU-b")):
    """Return what each rank saw, on a machine with these GPUs."""
    for name in ("CUDA_VISIBLE_DEVICES", "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        os.environ.pop(name, None)
    os.environ |= variables or {}
    tempfile.tempdir = str(folder)  # for the GPUs' locks
    devices._cuda = lambda: [devices.Device("cuda", name) for name in gpus]
    spec = probe_spec(folder, kind, settings)
    spec.activate_plugins(folder)
    on_stop = signal.getsignal(signal.SIGTERM)
    with launch(spec.load_stage(), spec, context(folder, resources=resources), folder) as launched:
        ranks = launched.run().metrics["ranks"]
    assert signal.getsignal(signal.SIGTERM) is on_stop
    return ranks
