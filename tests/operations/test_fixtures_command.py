"""`ptfile fixtures`. torch confirms each answer, and ptfile must then give the same."""

import dataclasses
import errno
import hashlib
import json
import os
import pickletools
import tarfile
import zlib
from functools import reduce
from operator import getitem
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import ptfile
from ptfile.dtypes import TORCH_DTYPES
from ptfile.operations.fixtures import damaged, sound
from ptfile.operations.fixtures.encoding import FixedDeflater
from ptfile.sources.output import FileOutput
from tests.oracle import DENSE, bits
from tests.support import files_here, put, python, run

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:torch")
SOUND = [case.file for case in sound.list_cases()]
DIGEST = "ba0b53f0bd9a51f11c411831542241dff781526ae597024b9c5f593f1566fbed"


@pytest.fixture(scope="module")
def suite(tmp_path_factory):
    return Path(ptfile.fixtures(tmp_path_factory.mktemp("suite")).file)


def answers_of(path):
    text = Path(f"{path}.expected.json").read_text("ascii")
    return json.loads(text, parse_constant=pytest.fail)


def contents(folder):
    return {path.name: path.read_bytes() for path in sorted(Path(folder).iterdir())}


def spelled(number):
    if isinstance(number, complex):
        return [spelled(number.real), spelled(number.imag)]
    return number if np.isfinite(float(number)) else json.dumps(number)


def check_values(tensor, wanted):
    if tensor.is_quantized:
        if wanted["axis"] is None:
            quantizer = [tensor.q_scale(), tensor.q_zero_point(), None]
        else:
            lists = (tensor.q_per_channel_scales(), tensor.q_per_channel_zero_points())
            quantizer = [*(each.tolist() for each in lists), tensor.q_per_channel_axis()]
        assert quantizer == [wanted[key] for key in ("scale", "zero_point", "axis")]
        if "x" not in wanted["dtype"]:  # of the others, torch gives only the packed bytes
            assert tensor.int_repr().flatten().tolist() == wanted["integers"]
        tensor = tensor.dequantize()
    data = bits(tensor)[2]
    assert (data.hex(), hashlib.sha256(data).hexdigest()) == (wanted["hex"], wanted["sha256"])
    if TORCH_DTYPES[wanted["dtype"]].kind == "p":
        tensor = tensor.view(getattr(torch, f"uint{8 * tensor.element_size()}"))
    numbers = tensor.detach().resolve_conj().resolve_neg().flatten().tolist()
    assert json.dumps(list(map(spelled, numbers))) == json.dumps(wanted["values"])


@pytest.mark.parametrize("name", [name for name in SOUND if "burn" not in name])
def test_torch_confirms_the_answers(suite, name):
    answers, tags, keys = answers_of(suite / name), set(), {}
    tree = torch.load(suite / name, lambda data, tag: tags.add(tag) or data, weights_only=False)
    assert list(ptfile.flatten(tree)) == list(answers["tensors"])
    assert tags == {answers["written_with"]["device"] for _ in answers["tensors"]}
    for wanted in answers["tensors"].values():
        tensor = reduce(getitem, wanted["path"], tree)
        found = {
            "dtype": str(tensor.dtype).removeprefix("torch."),
            "shape": list(tensor.shape),
            "strides": list(tensor.stride()),
            "offset": tensor.storage_offset(),
            "parameter": isinstance(tensor, torch.nn.Parameter),
            "requires_grad": tensor.requires_grad,
            "conj": tensor.is_conj(),
            "neg": tensor.is_neg(),
        }
        assert found == {key: wanted.get(key, False) for key in found}
        check_values(tensor, wanted)
        storage, stored = tensor.untyped_storage(), answers["storages"][wanted["storage"]]
        assert (storage.nbytes(), bytes(storage.tolist()).hex()) == (
            stored["nbytes"],
            stored["hex"],
        )
        assert (
            keys.setdefault(storage.data_ptr() or id(tensor), wanted["storage"])
            == wanted["storage"]
        )
    assert len(set(keys.values())) == len(keys)
    for path, value in answers["values"]:
        assert repr(reduce(getitem, path, tree)) == repr(value)
    try:
        torch.load(suite / name, "cpu", weights_only=True)
    except Exception:
        assert not answers["torch_weights_only"]
    else:
        assert answers["torch_weights_only"]


def test_ptfile_gives_the_answers(suite):
    for name in SOUND:
        if name == "zip_dtype_complex32.pt" and "complex32" not in DENSE:
            continue
        answers, tree = answers_of(suite / name), ptfile.load(suite / name)
        with ptfile.open(suite / name) as checkpoint:
            assert checkpoint.format == answers["container"]
            assert list(checkpoint) == list(answers["tensors"])
            for key, wanted in answers["tensors"].items():
                tensor = checkpoint[key]
                array = tensor.dequantize() if "scale" in wanted else tensor.numpy()
                assert (array.tobytes().hex(), list(array.shape)) == (
                    wanted["hex"],
                    wanted["shape"],
                )
                assert "scale" in wanted or tensor.storage.key == wanted["storage"]
        arrays = ptfile.flatten(tree)
        assert all(np.shares_memory(arrays[a], arrays[b]) for a, b in answers["shares"])
        assert ptfile.scan(suite / name).weights_only is answers["torch_weights_only"], name


@pytest.mark.parametrize("name", [case.file for case in damaged.list_cases()])
def test_a_damaged_file_is_refused_as_its_answers_say(suite, name):
    wanted = answers_of(suite / name)["error"]
    with pytest.raises(getattr(ptfile, wanted["type"])) as caught:
        ptfile.load((suite / name).read_bytes())
    assert all(word in str(caught.value) for word in wanted["mentions"])


def test_burn_s_dialect_has_no_tensor_table_memo_or_persistent_id(suite):
    with tarfile.open(suite / "burn_linear.tar") as archive:
        assert archive.getnames() == ["sys_info", "pickle", "storages"]
        codes = {
            code.name for code, _, _ in pickletools.genops(archive.extractfile("pickle").read())
        }
        assert archive.extractfile("storages").read().endswith(np.array([0.75, 1], "<f4").tobytes())
    assert "SHORT_BINSTRING" in codes
    assert codes.isdisjoint({"BINPERSID", "BINPUT", "BINUNICODE"})


def test_the_suite_covers_every_dtype_and_choice(suite):
    answers = [answers_of(suite / name) for name in SOUND]
    dtypes = {t["dtype"] for each in answers for t in each["tensors"].values()}
    assert dtypes == set(TORCH_DTYPES) - {"bcomplex32"}
    singles = [a for a in answers if [t["dtype"] for t in a["tensors"].values()] == ["float32"]]
    layouts = [
        {(a["container"], str(a["written_with"])) for a in some} for some in (singles, answers)
    ]
    assert layouts[0] == layouts[1]
    for field in ptfile.Layout._fields[1:]:
        assert len({each["written_with"][field] for each in answers}) > 1
    assert ["embedding", "tied"] in answers_of(suite / "tar_shared.tar")["shares"]
    readme = (suite / "README.md").read_text("ascii")
    assert all(f"`{n}`" in readme for n in os.listdir(suite) if n.endswith((".pt", ".tar")))


def test_the_bytes_are_pinned_and_need_no_torch(suite):
    """Users keep these files. If they change on purpose, pin the new digest."""
    code = "import ptfile, sys; ptfile.fixtures('again'); assert 'torch' not in sys.modules"
    python(code, env=os.environ | {"PYTHONHASHSEED": "7", "PTFILE_KERNELS": "numpy", "TZ": "JST-9"})
    assert contents("again") == contents(suite)
    files = b"".join(name.encode() + data for name, data in sorted(contents(suite).items()))
    assert hashlib.sha256(files).hexdigest() == DIGEST


@given(st.lists(st.tuples(st.binary(max_size=9), st.integers(0, 400)), max_size=12))
def test_zlib_inflates_the_suite_s_deflate(runs):
    data, deflater = b"".join(piece * count for piece, count in runs * 2), FixedDeflater()
    assert zlib.decompress(deflater.compress(data) + deflater.flush(), -15) == data


def test_the_command_reports_and_refuses_to_overwrite():
    assert "  ptfile fixtures " in run("fixtures", "--help")[0].partition("Examples:")[2]
    put("out/README.md", b"mine"), put("out/notes.txt", b"also mine")
    assert "README.md: the target exists; pass --force" in run("fixtures", "out", status=2)[1]
    assert contents("out") == {"README.md": b"mine", "notes.txt": b"also mine"}
    report = json.loads(run("fixtures", "out", "--force", "--json")[0])
    files = contents("out")
    assert files.pop("notes.txt") == b"also mine"
    assert (report["file"], report["ok"], report["sound"]) == ("out", True, SOUND)
    assert len(report["sound"]) >= 60 and len(report["damaged"]) >= 10
    assert len(files) == 2 * len(report["sound"] + report["damaged"]) + 1
    assert report["nbytes"] == sum(map(len, files.values()))
    for wrong in ("out/notes.txt", "", "-"):
        assert "folder" in run("fixtures", wrong, status=2)[1]


@pytest.mark.parametrize("step", ["finish", "commit"])
def test_a_failure_leaves_nothing(step, monkeypatch):
    original = getattr(FileOutput, step)

    def failing(output):
        if output._name.endswith("tar_views.tar"):
            raise OSError(errno.ENOSPC, "No space left on device")
        original(output)

    monkeypatch.setattr(FileOutput, step, failing)
    with pytest.raises(OSError, match="No space"):
        ptfile.fixtures("new/suite")
    assert files_here() == []


def test_the_folder_may_be_a_url():
    report = ptfile.fixtures("memory://suite-of-fixtures")
    assert list(ptfile.open(f"{report.file}/zip_root_list.pt")) == ["0", "1"]
    with pytest.raises(dataclasses.FrozenInstanceError):
        report.nbytes = 0
