"""Save and load a checkpoint's weights and optimiser state.

The main process writes whole tensors as plain files. Sharded ones use PyTorch's distributed checkpoint format. Either
form loads into either, on any number of ranks, so a stage can resume with other `resources`.
"""

import warnings
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from safetensors import safe_open
from safetensors.torch import save_file
from torch.distributed.tensor import DTensor, distribute_tensor

from burnish.core.world import World
from burnish.errors import SettingError

Tensors = dict[str, torch.Tensor]

_WEIGHTS = "trained.safetensors"
_WEIGHT_SHARDS = "trained"
_OPTIMIZER = "optimizer.pt"
_OPTIMIZER_SHARDS = "optimizer"


def whole(tensor: torch.Tensor) -> torch.Tensor:
    """Return the whole of a tensor that may be sharded. Every rank must call this for a sharded one."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def save_weights(tensors: Tensors, folder: Path, world: World) -> None:
    """Write the tensors into `folder`. Every rank calls this."""
    folder.mkdir(parents=True, exist_ok=True)
    if any(isinstance(tensor, DTensor) for tensor in tensors.values()):
        _save_shards(tensors, folder / _WEIGHT_SHARDS)
    elif world.is_main_process:
        save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, folder / _WEIGHTS)


def load_weights(tensors: Tensors, folder: Path) -> None:
    """Copy the saved weights into `tensors`, in place."""
    if not (folder / _WEIGHTS).exists():
        _load_shards(tensors, folder / _WEIGHT_SHARDS)
        return
    with safe_open(folder / _WEIGHTS, "pt") as saved:
        for name, tensor in tensors.items():
            tensor.copy_(_laid_out_as(tensor, saved.get_tensor(name)))


def save_optimizer(optimizer: Any, folder: Path, world: World) -> None:
    """Write the optimiser's state. Sharded tensors are saved apart, and None takes their place in the main file."""
    saved = optimizer.state_dict()
    shards: Tensors = {}
    saved["state"] = {index: dict(state) for index, state in saved["state"].items()}
    for index, state in saved["state"].items():
        for name, value in list(state.items()):
            if isinstance(value, DTensor):
                shards[f"{index}.{name}"] = value
                state[name] = None
    if shards:
        _save_shards(shards, folder / _OPTIMIZER_SHARDS)
    if world.is_main_process:
        torch.save(saved, folder / _OPTIMIZER)


def load_optimizer(optimizer: Any, folder: Path) -> None:
    """Load the optimiser's state, sharding each tensor as its weight is sharded now."""
    if not (folder / _OPTIMIZER).exists():
        raise other_layout(folder)
    saved = torch.load(folder / _OPTIMIZER, map_location="cpu", weights_only=True, mmap=True)
    shards: Tensors = {}
    weights = [weight for group in optimizer.param_groups for weight in group["params"]]
    for index, state in saved["state"].items():
        for name, value in state.items():
            if value is None and (folder / _OPTIMIZER_SHARDS).exists():
                state[name] = shards[f"{index}.{name}"] = torch.empty_like(weights[index].data)
            elif torch.is_tensor(value) and value.dim():
                state[name] = _laid_out_as(weights[index], value).clone()
    if shards:
        _load_shards(shards, folder / _OPTIMIZER_SHARDS)
    optimizer.load_state_dict(saved)


def zero_file(rank: int, ranks: int) -> str:
    """Return the name of the file that holds one rank's DeepSpeed state."""
    return f"zero-{rank}-of-{ranks}.pt"


def other_layout(folder: Path) -> SettingError:
    """Return the error for a checkpoint that the current strategy cannot load.

    DeepSpeed's state is flat, and fits only the number of ranks that wrote it.
    """
    ranks = len(list(folder.glob("zero-*.pt")))
    wanted = f"`strategy: deepspeed` on {ranks} ranks" if ranks else "`strategy: ddp` or `fsdp`"
    return SettingError(
        ("resources",),
        f"cannot go on from the stage's checkpoint, which needs {wanted}. Use that, or start afresh by deleting "
        f"{folder.parent}, or with `resources.storage` the stage's folder there.",
    )


def _laid_out_as(weight: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
    if not isinstance(weight, DTensor):
        return value
    return distribute_tensor(value, weight.device_mesh, weight.placements, src_data_rank=None)


def _save_shards(tensors: Tensors, folder: Path) -> None:
    try:
        dcp.save(tensors, checkpoint_id=folder)
    except dcp.CheckpointException as error:  # it is not an `Exception`, so raise its cause
        raise next(iter(error.failures.values()))[0] from error


def _load_shards(tensors: Tensors, folder: Path) -> None:
    with warnings.catch_warnings(action="ignore"):  # PyTorch warns that each rank reads on its own
        dcp.load(tensors, checkpoint_id=folder, no_dist=True)
