"""The metrics that reach TensorBoard, Weights & Biases (offline) and MLflow's system metrics."""

import json
import struct

import pytest
from workspaces import SHORT_CHAIN, wait_until

from burnish.core.settings import Resources
from burnish.errors import SettingError
from burnish.kinds import resources


def tensorboard_scalars(folder):
    from tensorboardX.proto.event_pb2 import Event

    (file,) = folder.iterdir()
    data, scalars = file.read_bytes(), []
    while data:  # each record is a length, a checksum, an event and another checksum
        (length,) = struct.unpack("<Q", data[:8])
        event = Event.FromString(data[12 : 12 + length])
        scalars += [(value.tag, event.step, round(value.simple_value, 3)) for value in event.summary.value]
        data = data[16 + length :]
    return scalars


def wandb_records(file):
    from wandb.proto.wandb_internal_pb2 import Record

    data, records = file.read_bytes()[7:], []
    while data:  # each record is a checksum, a length, a type and its content. These fit in the file's first block.
        (length,) = struct.unpack("<H", data[4:6])
        records.append(Record.FromString(data[7 : 7 + length]))
        data = data[7 + length :]
    return records


@pytest.mark.slow
def test_a_jobs_metrics_reach_tensorboard_and_wandb_and_its_load_reaches_mlflow(shell):
    shell.write("params/toy.yaml", "resources: {report_to: [tensorboard, wandb]}\n" + SHORT_CHAIN)
    shell.env |= {"WANDB_MODE": "offline", "HOME": str(shell.home)}
    process = shell.hold("sft", "burnish", "run")
    wait_until(lambda: [run for run in shell.runs("sft") if "system/cpu_utilization_percentage" in run.data.metrics])
    shell.release("sft")
    shell.finish(process)
    assert shell.runs("sft")[0].data.metrics["system/system_memory_usage_megabytes"] > 100

    losses = [(1, 1), (2, 0.5), (3, 0.333), (4, 0.25)]
    scalars = tensorboard_scalars(shell.root / ".burnish/tensorboard/toy_1/sft")
    assert scalars == [*(("loss", step, loss) for step, loss in losses), ("final/beta", 0, 0.1)]

    (file,) = shell.root.glob(".burnish/wandb/offline-run-*/*.wandb")
    records = wandb_records(file)
    run = next(record.run for record in records if record.HasField("run"))
    assert (run.project, run.run_group, run.display_name) == ("toy", "toy #1", "sft")
    rows = [
        {item.key or item.nested_key[0]: json.loads(item.value_json) for item in record.history.item}
        for record in records
        if record.HasField("history")
    ]
    assert [(row["step"], round(row["loss"], 3)) for row in rows] == losses
    wait_until(lambda: not shell.processes(), 30)


def test_a_mirror_that_is_not_installed_is_refused_before_anything_runs(monkeypatch):
    monkeypatch.setitem(resources.MODULES, "wandb", "not_installed")
    with pytest.raises(SettingError, match=r"resources\.report_to\.1 needs .* the `wandb` extra"):
        resources.check_launch(Resources(report_to=["tensorboard", "wandb"]), "cpu")
