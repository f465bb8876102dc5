import tempfile

import pytest

from burnish.runner.launch.devices import Device, hold_device

GPUS = [Device("cuda", name) for name in "abc"]


class Waited(Exception):
    pass


def give_up(message):
    raise Waited(message)


def test_a_stage_with_a_server_holds_all_of_its_devices_or_none(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with hold_device(GPUS, tmp_path, give_up, extra=1) as first:
        assert (first.id, first.extra_ids) == ("a", ("b",))
        with pytest.raises(Waited, match="Waiting for the CUDA"), hold_device(GPUS, tmp_path, give_up, extra=1):
            pass
        with hold_device(GPUS, tmp_path, give_up) as second:
            assert second == Device("cuda", "c")
