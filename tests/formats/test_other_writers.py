"""Files from NumPy, MLX, AOTInductor and libraries that wrap torch's tensors."""

import io
import zipfile
from collections import OrderedDict

import ml_dtypes
import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp

import ptfile

VALUES = np.arange(600, dtype="f4").reshape(20, 30)


def saved(value):
    torch.save(value, buffer := io.BytesIO())
    return buffer.getvalue()


def zipped(members):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def npy(array):
    np.save(buffer := io.BytesIO(), array)
    return buffer.getvalue()


def npy_with(header, data):
    return b"\x93NUMPY\1\0" + len(header).to_bytes(2, "little") + header + data


class Call:
    def __init__(self, function, *args):
        self.call = (function, args)

    def __reduce__(self):
        return self.call


class Image(torch.Tensor):
    pass


def rebuild_on_device(*args):
    return "device", torch._utils._rebuild_tensor_v2(*args[:6]), args[6]


def rebuild_typed(function, class_, args, state):
    return class_.__name__, function(*args), state


@pytest.mark.filterwarnings("ignore")
def test_another_librarys_tensors_are_read_and_kept_as_its_calls(tmp_path):
    weight = torch.arange(8.0)[2:].reshape(2, 3).t()
    args = (weight._typed_storage(), 2, (3, 2), weight.stride(), False, OrderedDict())
    typed = Call(rebuild_typed, torch._utils._rebuild_tensor_v2, Image, args, {"size": 3})
    data = saved({"npu": Call(rebuild_on_device, *args, 29), "fastai": typed})
    loaded = ptfile.load(data)
    assert np.array_equal(loaded["npu"], weight)
    assert np.array_equal(loaded["fastai"], weight)
    ptfile.convert(data, tmp_path / "kept.pt", objects="keep")
    kept = torch.load(tmp_path / "kept.pt", weights_only=False)
    assert [value[::2] for value in kept.values()] == [("device", 29), ("Image", {"size": 3})]
    assert all(torch.equal(value[1], weight) for value in kept.values())


@pytest.mark.parametrize(
    ("value", "names"),
    [
        ({"conv": {"w": VALUES}, "b": VALUES[0]}, ["conv.w", "b"]),
        (np.array([VALUES, VALUES[0], "note"], object), ["0", "1"]),
        (np.array([[{"w": VALUES}], [None]], object), ["0.0.w"]),
    ],
)
@pytest.mark.parametrize("everything", [False, True])
def test_arrays_in_an_object_array_are_listed_as_they_are_converted(
    value, names, everything, tmp_path
):
    with ptfile.open(npy(value), all_tensors=everything) as checkpoint:
        assert list(checkpoint) == names
    ptfile.convert(npy(value), tmp_path / "out.npz", all_tensors=everything)
    assert sorted(np.load(tmp_path / "out.npz")) == sorted(names)
    assert ptfile.load(npy(value)).shape == np.asarray(value).shape


def test_an_npz_gives_its_other_members_as_numpy_does():
    data = zipped({"a.npy": npy(VALUES), "b.npy": npy(VALUES), "meta.json": "{}"})
    loaded = ptfile.load(data)
    assert list(loaded) == list(np.load(io.BytesIO(data)))
    assert loaded["meta.json"] == b"{}"
    assert np.array_equal(ptfile.load(data, member="b.npy"), VALUES)


@pytest.mark.filterwarnings("ignore")
def test_an_array_beside_a_checkpoint_does_not_make_an_npz():
    data = zipped({"mean.npy": npy(VALUES), "weights": saved({"w": torch.ones(2)})})
    with ptfile.open(data) as checkpoint:
        assert list(checkpoint) == ["w"]


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, ml_dtypes.float8_e5m2])
def test_numpy_files_of_types_that_numpy_lacks_keep_their_type(dtype):
    loaded = ptfile.load(zipped({"w.npy": npy(VALUES.astype(dtype))}))["w"]
    assert (loaded.dtype, loaded.tobytes()) == (dtype, VALUES.astype(dtype).tobytes())


def test_python_2_longs_are_read_and_field_names_are_left_alone():
    header = b"{'descr': [('x2L,\xe9', '<f4')], 'fortran_order': False, 'shape': (2L,)}\n"
    assert ptfile.load(npy_with(header, bytes(8))).dtype.names == ("x2L,\xe9",)


UNALIGNED = b"{'descr': '<f4', 'fortran_order': False, 'shape': (20, 30)} \n"


@pytest.mark.parametrize(
    "member",
    [npy(VALUES), npy(np.asfortranarray(VALUES)), npy_with(UNALIGNED, VALUES.tobytes())],
    ids=["plain", "fortran", "unaligned"],
)
def test_every_whole_read_of_an_npz_member_checks_its_crc(member):
    data = bytearray(zipped({"w.npy": member}))
    assert ptfile.verify(bytes(data)).checksums
    assert np.array_equal(ptfile.load(bytes(data))["w"], VALUES)
    data[1000] ^= 1
    with ptfile.open(bytes(data)) as checkpoint, pytest.raises(ptfile.ChecksumError):
        checkpoint["w"].numpy()
    with pytest.raises(ptfile.ChecksumError):
        ptfile.load(bytes(data))


def test_the_weights_of_a_compiled_package_are_views_of_its_storages(tmp_path):
    from torch.export.pt2_archive._package import package_pt2
    from torch.export.pt2_archive._package_weights import TensorProperties, Weights

    base = torch.randn(4, 3)
    wanted = {"fc.weight": base, "tail": base[2:], "other": torch.arange(3)}
    weights = Weights({name: (t, TensorProperties(t)) for name, t in wanted.items()})
    package_pt2(str(tmp_path / "m.pt2"), aoti_files={"model": [weights]})
    loaded = ptfile.load(tmp_path / "m.pt2")
    assert set(loaded) == set(wanted)
    assert all(np.array_equal(loaded[name], tensor) for name, tensor in wanted.items())


def test_a_zip_whose_signature_was_overwritten_opens_with_a_warning(tmp_path):
    data = b"05" + saved({"w": torch.ones(3)})[2:]
    with pytest.warns(Warning, match="overwritten"):
        ptfile.convert(data, tmp_path / "out.pt")
    assert torch.equal(torch.load(tmp_path / "out.pt")["w"], torch.ones(3))
    assert "overwritten" in ptfile.verify(data).problems[0].message


class Wrapper(torch.Tensor):
    @staticmethod
    def __new__(cls, like, **attributes):
        made = torch.Tensor._make_wrapper_subclass(cls, like.shape, dtype=like.dtype)
        vars(made).update(attributes)
        return made

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        is_question = function is torch.ops.aten.is_pinned.default
        return False if is_question else args[0]  # saving only detaches and copies


@pytest.mark.filterwarnings("ignore")
def test_a_wrapper_in_a_chunk_is_read_only_if_it_adds_nothing_to_the_values(tmp_path):
    weight = torch.randn(4, 4)
    state = {
        "plain": Wrapper(weight, inner=weight),
        "scaled": Wrapper(weight, inner=weight, scale=torch.ones(1)),
    }
    dcp.save(state, checkpoint_id=tmp_path / "step", no_dist=True)
    assert ptfile.verify(tmp_path / "step").ok
    with pytest.raises(ptfile.UnsupportedError, match=r"Wrapper.*exclude"):
        ptfile.convert(tmp_path / "step", tmp_path / "out.npz")
    ptfile.convert(tmp_path / "step", tmp_path / "out.npz", exclude="scaled")
    assert np.array_equal(np.load(tmp_path / "out.npz")["plain"], weight)
