import datetime
import json
import os

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import pyrocrl as crl
from pyrocrl.io.model_file import decode, encode


@pytest.fixture
def saved(fitted, tmp_path):
    fitted.save(tmp_path / "model.pt")
    return tmp_path / "model.pt"


@pytest.mark.parametrize("damage", ["truncated", "flipped bit", "empty", "foreign", "tensor missing"])
def test_damaged_files_are_refused(saved, damage):
    data = bytearray(saved.read_bytes())
    if damage == "foreign":
        torch.save({"weight": torch.ones(2)}, saved)
    elif damage == "tensor missing":
        content = torch.load(saved)
        content["tensors"].popitem()
        torch.save(content, saved)
    else:
        data[len(data) // 2] ^= 1
        saved.write_bytes({"truncated": data[:1000], "flipped bit": data, "empty": b""}[damage])
    with pytest.raises(crl.ModelFileError, match="damaged"):
        crl.load(saved)


def test_a_newer_file_asks_for_an_upgrade(saved):
    torch.save({**torch.load(saved), "format": 99}, saved)
    with pytest.raises(crl.ModelFileError, match="format 99.*Upgrade"):
        crl.load(saved)


def test_loading_runs_no_code(saved, tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"format": 1, "metadata": MakesAFolder()}, saved)
    with pytest.raises(crl.ModelFileError):
        crl.load(saved)
    assert not (tmp_path / "ran").exists()


def test_a_failed_save_leaves_the_old_file_and_no_litter(fitted, saved, monkeypatch):
    def fill_disk(content, file):
        file.write(b"half")
        raise OSError("No space left on device")

    before = saved.read_bytes()
    monkeypatch.setattr(torch, "save", fill_disk)
    with pytest.raises(OSError, match="No space"):
        fitted.save(saved)
    assert saved.read_bytes() == before
    assert list(saved.parent.iterdir()) == [saved]


@pytest.mark.slow
def test_own_decoder_is_trained_as_a_copy_and_needed_at_load(correlated, tmp_path):
    def decoder():
        return nn.Sequential(nn.Linear(3, 32), nn.GELU(), nn.Linear(32, 20))

    mine, X = decoder(), correlated[0].X
    before = mine[0].weight.clone()
    model = crl.IndependentSupport(3, decoder=mine, max_steps=0, progress=False, random_state=np.int64(0)).fit(X)
    assert torch.equal(mine[0].weight, before)
    model.save(tmp_path / "model.pt")
    with pytest.raises(crl.ModelFileError, match="decoder=module"):
        crl.load(tmp_path / "model.pt")
    with pytest.raises(crl.ModelFileError, match="architecture"):
        crl.load(tmp_path / "model.pt", decoder=nn.Linear(3, 20))
    restored = crl.load(tmp_path / "model.pt", decoder=decoder()).inverse_transform(model.transform(X))
    assert ((restored - X).std(0) / X.std(0)).mean() < 0.1


@pytest.mark.parametrize(
    "value",
    [("a", 1), {1: "x", "1": None}, frozenset([2]), b"\x00", pd.Timestamp("2020-01-02"), datetime.date(2020, 1, 2)],
    ids=str,
)
def test_values_keep_their_type(value):
    restored = decode(json.loads(json.dumps(encode(value))))
    assert (restored, type(restored)) == (value, type(value))
