"""What holds for every kind of tensor: its hooks all tell of the same values."""

import inspect
import io
import itertools
import pkgutil
import re
from functools import cache
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory

import gguf
import h5py
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import ptfile
import ptfile.tensors
from ptfile import lazy
from ptfile.dtypes import DTYPES
from ptfile.editing.merges.methods import parse_method
from ptfile.editing.options import Options
from ptfile.formats.foreign.gguf.quantizing import QuantizedBlocks
from ptfile.models.quantization.schemes.gptq import SymmetricZeros
from ptfile.sources.reader import Reader
from ptfile.tensors.adapters import DeviceTensor, as_tensor
from ptfile.tensors.arithmetic import Kronecker, RescaledToNorm
from ptfile.tensors.base import Chunk, Tensor, box_slices, whole
from ptfile.tensors.blocks import EncodedTensor, Encoding
from ptfile.tensors.chunked import ChunkedTensor, DeferredTensor, concatenated
from ptfile.tensors.codes import reinterpret, transpose, unpack
from ptfile.tensors.computed import (
    ByteSwapped,
    CastTensor,
    Computed,
    PermutedTensor,
    ReshapedTensor,
)
from ptfile.tensors.dequantized import dequantize, with_encoding
from ptfile.tensors.elementwise import Elementwise, Norms
from ptfile.tensors.foreign import ForeignTensor
from ptfile.tensors.merged import Merged
from ptfile.tensors.probe import Probe
from ptfile.tensors.quantizing import BlockScales, RoundedCodes
from ptfile.tensors.rounded import RoundedWeight
from ptfile.tensors.scattered import Scattered
from ptfile.tensors.structural import Flattened, RowCached, SlicedTensor
from ptfile.tensors.tiled import Tiled
from ptfile.tensors.undoing import undo
from tests.oracle import saved
from tests.ranks import save_as_ranks
from tests.support import ROOT, members, quiet, written, zipped

CUBE = torch.arange(60.0).reshape(3, 4, 5)


def stored(tensor):
    return ptfile.open(saved(tensor))["tensor"]


def quantized(dtype):
    with quiet():
        return stored(torch.quantize_per_tensor(CUBE % 7, 0.5, 1, dtype))


def in_chunks(array):
    with h5py.File(file := io.BytesIO(), "w") as written:
        written.create_dataset("cube", data=array, chunks=(2, 3, 2), compression="gzip")
    return file.getvalue()


def small_chunk(tensor):
    """The second of two like chunks of a distributed checkpoint, once the first was read."""
    with TemporaryDirectory() as folder:
        save_as_ranks({"w": torch.cat([-tensor, tensor])}, folder, 2)
        files = {path.name: path.read_bytes() for path in Path(folder).iterdir()}
    first, second = ptfile.open(zipped(files))["w"].shards
    first.tensor.numpy()
    return second.tensor


@cache
def kinds():
    """Tensors, each with the values that it must have."""
    cube, plain, square = CUBE.numpy(), stored(CUBE), stored(CUBE[0, :, :4])
    swapped = members(written(cube.byteswap())) | {"archive/byteorder": b"big"}
    grid = [
        Chunk((0, row, column), stored(CUBE[:, row : row + 2, column : column + width].clone()))
        for row in (0, 2)
        for column, width in ((0, 3), (3, 2))
    ]
    pairs = Encoding("negated pairs", plain.dtype, 2, np.negative)
    pairs_of_codes = stored(CUBE.to(torch.uint8))
    codes = np.stack([cube % 16, cube // 16], 2).reshape(3, 8, 5).astype("u1")
    scaled = dequantize(plain, stored(CUBE[:, :2, :2]), (3, 4), zero=1)
    scaled_cube = (cube - 1) * cube[:, [0, 0, 0, 1]][:, :, [0, 0, 0, 0, 1]]
    rows, q8_0 = torch.arange(384.0).reshape(2, 3, 64).sin(), gguf.GGMLQuantizationType.Q8_0
    linear = parse_method(Options({}), 2)
    eights = np.full((3, 4), 8, "u1")
    largest = BlockScales(plain, (1, 3, 5), plain.dtype, np.copy)
    assigned = (plain._view((3, 4), (20, 5), 1), stored(-CUBE[..., 1]), "column")
    return {
        "stored": (plain, cube),
        "another view": (plain._view((3, 4, 5), (1, 3, 12), 0), cube.reshape(5, 4, 3).T),
        "stride 0": (stored(CUBE[:, :1].expand(3, 4, 5)), cube[:, :1].repeat(4, 1)),
        "negated": (stored(CUBE._neg_view()), -cube),
        "big-endian": (ptfile.open(zipped(swapped))["tensor"], cube),
        "scalar": (stored(CUBE[1, 1, 1]), np.array(26, "f4")),
        "array": (as_tensor(cube), cube),
        "array, reversed": (as_tensor(cube[::-1]), cube[::-1]),
        "cast": (CastTensor(plain, DTYPES["float16"]), cube.astype("f2")),
        "cast wider": (CastTensor(plain, DTYPES["float64"]), cube.astype("f8")),
        "byte-swapped": (ByteSwapped(plain), cube.byteswap()),
        "permuted": (PermutedTensor(plain, (2, 0, 1)), cube.transpose(2, 0, 1)),
        "square": (PermutedTensor(square, (0, 1)), cube[0, :, :4]),
        "square, transposed": (PermutedTensor(square, (1, 0)), cube[0, :, :4].T),
        "reshaped": (ReshapedTensor(stored(CUBE.flatten()), (5, 4, 3)), cube.reshape(5, 4, 3)),
        "joined": (concatenated([plain, stored(-CUBE)], 1), np.concatenate([cube, -cube], 1)),
        "grid": (ChunkedTensor(plain.dtype, plain.shape, grid), cube),
        "deferred": (DeferredTensor(plain.dtype, plain.shape, lambda: plain, False), cube),
        "small chunk": (small_chunk(CUBE), cube),
        "quantized": (quantized(torch.qint8), (cube % 7 * 2 + 1).astype("i1")),
        "dequantized": (quantized(torch.qint8)._dense(), cube % 7),
        "dequantized from 4 bits": (quantized(torch.quint4x2)._dense(), cube % 7),
        "sliced": (SlicedTensor(plain, (range(1, 3), range(3, -1, -2), range(5))), cube[1:, ::-2]),
        "squeezed": (lazy.slice(plain, np.s_[None, :, 1]), cube[None, :, 1]),
        "flattened": (Flattened(plain), cube.flatten()),
        "banded": (RowCached(plain), cube),
        "tiled": (Tiled(plain, [range(0, n, 2) for n in cube.shape]), cube),
        "foreign": (ForeignTensor(cube), cube),
        "on a device": (DeviceTensor(CUBE.mT, plain.dtype), cube.transpose(0, 2, 1)),
        "cast to integers": (lazy.cast(plain, "int8"), cube.astype("i1")),
        "summed": (lazy.weighted_sum([plain, plain], [2, 0.5]), cube * 2.5),
        "unchanged": (
            Merged("w", [plain, plain], linear.make_rule([0.3, 0.7], has_base=False)),
            cube,
        ),
        "merged": (
            Merged("w", [plain, plain], linear.make_rule([3.0, -1.0], has_base=False)),
            cube * 2,
        ),
        "elementwise": (Elementwise(np.add, [plain, stored(CUBE[:1])]), cube + cube[:1]),
        "norms": (Norms(plain, (1, 4, 1)), np.sqrt((cube**2).sum((0, 2), keepdims=True))),
        "probe": (Probe(plain, 7), Probe(plain, 7).numpy()),
        "product": (lazy.matmul(square, square), cube[0, :, :4] @ cube[0, :, :4]),
        "Kronecker": (Kronecker(square, square), np.kron(cube[0, :, :4], cube[0, :, :4])),
        "called": (lazy.call(np.negative, plain, shape=plain.shape, dtype="float32"), -cube),
        "renormed": (
            RescaledToNorm(
                as_tensor(np.full((4, 2), 3, "f4")), as_tensor(np.arange(2, dtype="f4")), 1
            ),
            np.tile(np.array([0, 0.5], "f4"), (4, 1)),
        ),
        "encoded": (EncodedTensor(pairs, (3, 4, 5), [stored(CUBE.reshape(30, 2))]), -cube),
        "unpacked": (unpack(pairs_of_codes, 4, axis=1), codes),
        "reinterpreted": (reinterpret(plain, DTYPES["int32"]), cube.view("i4")),
        "transposed part": (transpose(plain), cube.transpose(0, 2, 1)),
        "scaled codes": (scaled, scaled_cube),
        "decoded": (with_encoding(scaled, "toy"), scaled_cube),
        "rounded": (RoundedWeight(scaled, DTYPES["float16"], "toy", 4), scaled_cube.astype("f2")),
        "block scales": (largest, cube[:, 2:, 4:]),
        "rounded codes": (
            RoundedCodes(largest, plain.dtype, np.divide),
            cube / cube[:, [2, 2, 2, 3], 4:],
        ),
        "packed": (undo(unpack(pairs_of_codes, 4, axis=1), as_tensor(codes))[1], cube.astype("u1")),
        "scattered": (
            Scattered(plain._view((60,), (1,), 0), [assigned]),
            np.where(cube % 5 == 1, -cube, cube).flatten(),
        ),
        "symmetric zeros": (SymmetricZeros(as_tensor(eights), 8, "gptq"), eights),
        "chunks of HDF5": (ptfile.open(in_chunks(cube))["cube"], cube),
        "Q8_0 blocks": (QuantizedBlocks(stored(rows), "Q8_0"), gguf.quantize(rows.numpy(), q8_0)),
        "densified": (stored(CUBE.to_sparse())._dense(), cube),
    }


def spans(length):
    starts = st.integers(0, length - 1)
    return starts.flatmap(
        lambda start: st.builds(
            range, st.just(start), st.integers(start + 1, length), st.integers(1, 3)
        )
    )


@pytest.mark.parametrize("kind", kinds())
@given(data=st.data())
def test_any_box_is_that_part_of_the_whole(kind, data):
    tensor, expected = kinds()[kind]
    box = tuple(data.draw(spans(length)) for length in tensor.shape)
    part = np.array(expected[box_slices(box)], order="C")
    for read in (tensor._read, tensor._borrow):
        found = read(box, Reader())
        assert (found.dtype, found.shape) == (part.dtype, part.shape)
        assert found.tobytes() == part.tobytes() and found.flags.c_contiguous
    if place := tensor._stored_at(box):
        assert Reader().read(*place, part.nbytes) == part.tobytes()
    assert tensor._cost().item_bytes >= part.itemsize


@pytest.mark.parametrize("kind", ["stored", "reshaped", "deferred"])
def test_what_lies_as_it_is_says_so(kind):
    tensor, _ = kinds()[kind]
    assert tensor._stored_at(whole(tensor.shape)) is not None


def test_equal_identity_means_equal_bytes():
    for (one, _), (other, _) in itertools.combinations(kinds().values(), 2):
        assert one._identity() != other._identity()
    plain, _ = kinds()["stored"]
    twins = [CastTensor(view, DTYPES["float16"]) for view in (plain, plain._copy())]
    assert twins[0]._identity() == twins[1]._identity()


def test_a_computed_kind_that_forgets_its_parameters_equals_no_other():
    plain, _ = kinds()["stored"]
    one, other = (Computed(plain, plain.dtype, (1, 4, 5)) for _ in range(2))
    assert one._identity() != other._identity()


def test_every_kind_is_held_to_the_contract_or_has_no_box_to_read():
    for package in (ptfile.tensors, ptfile.formats):
        for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            import_module(module.name)
    every = [Tensor]
    for kind in every:
        every += [sub for sub in kind.__subclasses__() if sub.__module__.startswith("ptfile.")]
    untested = set(every) - {type(tensor) for tensor, _ in kinds().values()}
    assert {kind.__name__ for kind in untested} == {
        *("Tensor", "Computed", "Unreadable", "Unread", "MetaTensor", "EncodedChunk"),
        *("SparseTensor", "NestedTensor", "PackedTensor", "_Unpacked", "_Calculated"),
        *("_Blocks", "_Bits", "UndecodedTensor", "UnknownDTypeTensor", "Summation"),
    }


def hooks():
    """The private methods of `Tensor`, except the helpers that no kind overrides."""
    methods = {name for name, value in vars(Tensor).items() if inspect.isfunction(value)}
    helpers = {"_blame", "_component", "_fetch", "_finish_checks", "_lacks", "_mark"}
    return {name for name in methods if re.match("_[a-z]", name)} - helpers


def test_the_table_of_hooks_names_every_hook_once():
    page = (ROOT / "docs" / "architecture.md").read_text(encoding="utf-8")
    table = page.partition("| Hook | Answers |")[2].partition("\n\n")[0]
    assert sorted(re.findall(r"^\| `(\w+)\(", table, re.M)) == sorted(hooks())


def test_every_hook_has_a_docstring():
    assert [name for name in hooks() if not getattr(Tensor, name).__doc__] == []
