"""What holds for every row of the table of formats."""

import gzip
import io
import json
import os
import random
import re
import shutil
import struct
import tarfile
import textwrap
import typing
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.package import PackageExporter

import ptfile
from ptfile.formats import table
from tests.support import (
    FIXTURES,
    FORMATS,
    ROOT,
    STATE,
    flipped,
    put,
    python,
    quiet,
    run,
    written,
    zipped,
)

LAYER = torch.nn.Linear(2, 1)


def tarred(path):
    with tarfile.open(path, "w") as archive:
        header = tarfile.TarInfo("w.pt")
        header.size = len(written())
        archive.addfile(header, io.BytesIO(written()))


def packaged(path):
    with PackageExporter(path) as exporter:
        exporter.extern("**")
        exporter.save_pickle("model", "state.pkl", LAYER.state_dict())


def as_npy(path):
    with open(path, "wb") as file:
        np.save(file, STATE["stem.weight"])


# Samples that are made on the spot. Any other row has a file in fixtures/formats.
MADE = {
    **{name: lambda path, name=name: put(path, written(format=name)) for name in FORMATS},
    "tar archive": tarred,
    "zip archive": lambda path: put(path, zipped({"w.safetensors": written(format="safetensors")})),
    "compressed": lambda path: put(path, gzip.compress(written(), mtime=0)),
    "npy": as_npy,
    "dcp": lambda path: dcp.save(LAYER.state_dict(), checkpoint_id=path, no_dist=True),
    "pt2": lambda path: torch.export.save(torch.export.export(LAYER, (torch.ones(2),)), path),
    "package": packaged,
    "torchscript": lambda path: torch.jit.script(LAYER).save(path),
    "huggingface": lambda path: ptfile.save(STATE, path, max_shard_size=100),
    "deepspeed": lambda path: shutil.copytree(FIXTURES / "deepspeed" / "zero2", path),
}
ROWS = pytest.mark.parametrize("row", table.FORMATS, ids=lambda row: row.name)


def sample(row):
    os.mkdir("runs")
    if row.name in MADE:
        path = f"runs/sample{row.suffixes[0] if row.suffixes else '.pt'}"
        with quiet():
            MADE[row.name](path)
        return path
    (stored,) = (FIXTURES / "formats").glob(f"{row.name}.*")
    return shutil.copy(stored, "runs")


def values(source):
    with quiet(), ptfile.open(source) as checkpoint:
        return {name: tensor.to_dense().tobytes() for name, tensor in checkpoint.items()}


@ROWS
def test_a_rows_sample_opens_as_that_format_and_every_command_reads_it(row):
    path = sample(row)
    with ptfile.open(path) as checkpoint:
        assert len(checkpoint) and (row.role == "wrapper" or checkpoint.format == row.name)
    ptfile.convert(path, "out.pt")
    assert values("out.pt") == values(path)
    assert ptfile.verify(path).ok and ptfile.stats(path).tensors and not ptfile.scan(path).problems


@ROWS
def test_a_rows_sample_is_found_in_a_folder(row):
    path = sample(row)
    assert values("runs") == values(path)
    if row.role == "weights" or row.suffixes:
        (line,) = run("verify", "--recursive", "runs", "--json")[0].splitlines()
        assert json.loads(line)["ok"]


@ROWS
def test_a_rows_sample_that_is_cut_or_flipped_raises_only_our_errors(row):
    path, chance = Path(sample(row)), random.Random(0)
    whole = values(path)
    files = [path] if path.is_file() else sorted(p for p in path.rglob("*") if p.is_file())
    for file in files:
        data = file.read_bytes()
        for at in chance.sample(range(len(data)), min(len(data), 400 // len(files))):
            for damaged in (data[:at], flipped(data, at, chance.randrange(8))):
                file.write_bytes(damaged)
                try:
                    found = values(path)
                except ptfile.Error:
                    continue
                assert len(damaged) == len(data) or found == whole, (file, at)
        file.write_bytes(data)


def test_the_type_of_format_lists_the_rows_that_are_written():
    assert set(typing.get_args(table.WritableFormat)) == set(table.WRITABLE)


def test_the_recipe_for_a_new_format_works_as_it_is_written():
    recipe = (ROOT / "CONTRIBUTING.md").read_text().partition("## Add a format")[2]
    module, row = map(textwrap.dedent, re.findall(r"```py\n(.*?) *```", recipe, re.S)[:2])
    formats = Path(shutil.copytree(Path(ptfile.__file__).parent, "ptfile")) / "formats"
    (formats / "toy.py").write_text(module)
    rows = (formats / "table.py").read_text().replace("FORMATS = (", f"FORMATS = ({row},")
    (formats / "table.py").write_text(rows)
    toy = b"TOY1" + struct.pack("<I2f", 2, 1.5, -2)
    put("runs/a.toy", toy), put("runs/no_suffix", toy), put("runs/b.toy.gz", gzip.compress(toy))
    put("in.zip", zipped({"w": toy, "notes.txt": b"hello"}))
    command = "import ptfile.cli.main as m; m.main()"
    python(command, "convert", "--recursive", "runs", "--out-dir", "out")
    python(command, "convert", "in.zip", "out/zipped.safetensors")
    found = [ptfile.load(path)["values"].tolist() for path in Path("out").glob("*.safetensors")]
    assert found == [[1.5, -2]] * 4
