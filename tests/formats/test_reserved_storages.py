"""Files that were saved under torch's `skip_data`, before and after a program has filled them."""

import os
import pickle

import numpy as np
import pytest
import torch

import ptfile
from tests.support import run

TREE = {"bias": torch.zeros(3), "step": torch.tensor(0), "weight": torch.ones(300, 100)}
READS = {
    "load": ptfile.load,
    "mmap": lambda path: ptfile.load(path, mmap=True),
    "key": lambda path: ptfile.load(path, key="bias", framework="torch"),
    "slice": lambda path: ptfile.open(path)["weight"][:2],
    "pickled": lambda path: pickle.loads(pickle.dumps(ptfile.open(path)["weight"])).numpy(),
    "hash": ptfile.hash,
    "stats": ptfile.stats,
    "diff": lambda path: ptfile.diff(path, path),
    "convert": lambda path: ptfile.convert(path, "copy.pt"),
}


@pytest.fixture(autouse=True)
def reserved(in_a_folder_of_its_own):
    with torch.serialization.skip_data():
        torch.save(TREE, "a.pt")


@pytest.mark.parametrize("read", READS.values(), ids=READS)
def test_an_unfilled_file_gives_no_values(read):
    with pytest.raises(ptfile.CorruptError, match="skip_data"):
        read("a.pt")
    assert os.listdir() == ["a.pt"]


def test_an_unfilled_file_is_listed_and_fails_verify():
    assert "weight" in run("ls", "a.pt")[0]
    assert "30,004 parameters" in run("info", "a.pt")[0]
    assert "skip_data" in "".join(run("verify", "a.pt", status=1))
    assert not ptfile.load("a.pt", verify=False)["weight"].any()


@pytest.mark.filterwarnings("error::ptfile.FileWarning")
def test_a_file_that_was_filled_afterwards_is_sound():
    with ptfile.open("a.pt") as checkpoint, open("a.pt", "r+b") as file:
        file.seek(checkpoint["weight"].storage.file_offset)
        file.write(TREE["weight"].numpy().tobytes())
    for read in READS.values():
        read("a.pt")
    assert ptfile.verify("a.pt").ok
    assert all(np.array_equal(value, TREE[name]) for name, value in torch.load("copy.pt").items())
