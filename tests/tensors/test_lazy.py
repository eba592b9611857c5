"""Expressions of `ptfile.lazy` against NumPy and torch, however they are read or written."""

import doctest
import io
import pickle
import runpy
import tracemalloc
from math import prod

import dask.array
import h5py
import numpy as np
import pytest
import torch
import zarr
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, basic_indices
from safetensors.torch import load as load_safetensors

import ptfile
from ptfile import lazy
from ptfile.sources import jobs
from ptfile.tensors import streaming, structural
from tests.oracle import saved
from tests.support import ROOT, CountingFile, flipped, put

READERS = {
    "zip": lambda data: torch.load(io.BytesIO(data))["w"].numpy(),
    "legacy": lambda data: torch.load(io.BytesIO(data))["w"].numpy(),
    "tar": lambda data: ptfile.load(data)["w"],  # torch no longer reads it safely
    "safetensors": lambda data: load_safetensors(data)["w"].numpy(),
    "npz": lambda data: np.load(io.BytesIO(data))["w"],
    "pickle": lambda data: pickle.loads(data)["w"],
}


def stored(tensor):
    return ptfile.open(saved(tensor))["tensor"]


def written(tree, **options):
    file = io.BytesIO()
    ptfile.save(tree, file, **options)
    return file.getvalue()


def leaf(draw, shape, dtype):
    values = np.random.default_rng(draw(st.integers(0, 99))).integers(-40, 40, shape) / 7
    array = np.array(values, dtype, order=draw(st.sampled_from("CF")))
    return draw(st.sampled_from([array, stored(torch.from_numpy(array))])), array


def step(draw, tensor, array):
    shape, ndim = array.shape, array.ndim
    names = ["slice", "slice", "permute", "reshape", "reshape", "stack", "cast", "sum", "call"]
    name = draw(
        st.sampled_from(names + ["concat", "split"] * bool(ndim) + ["matmul"] * (ndim == 2))
    )
    wide = "f8" if array.dtype == "f8" else "f4"
    axis = draw(st.integers(-ndim, ndim - 1)) if ndim else 0
    if name == "slice":
        index = draw(basic_indices(shape, allow_newaxis=True, max_dims=ndim + 1))
        return lazy.slice(tensor, index), array[index]
    if name == "permute":
        axes = draw(st.permutations(range(ndim)))
        return lazy.permute(tensor, axes), array.transpose(axes)
    if name == "reshape":
        new = draw(st.permutations([prod(shape[:axis]), *shape[axis:], 1]))
        return lazy.reshape(tensor, new), array.reshape(new)
    if name == "cast":
        dtype = draw(st.sampled_from(["float32", "float64", "int64"]))
        return lazy.cast(tensor, dtype), array.astype(dtype)
    if name == "call":
        return lazy.call(np.flip, tensor, shape=shape, dtype=array.dtype), np.flip(array)
    if name == "split":
        cut = draw(st.integers(0, shape[axis]))
        parts = lazy.split(tensor, [cut, shape[axis] - cut], axis)
        return parts[1], np.split(array, [cut], axis)[1]
    if name == "matmul":
        other, values = leaf(draw, (shape[1], 5), "f2")
        terms = map(np.outer, array.T.astype(wide), values.astype(wide))
        return lazy.matmul(tensor, other), sum(terms, np.zeros((shape[0], 5), wide))
    other, values = leaf(draw, shape, array.dtype)
    if name == "sum":
        factors = np.array([0.3, -1.7], wide)
        total = factors[0] * array.astype(wide) + factors[1] * values.astype(wide)
        return lazy.weighted_sum([tensor, other], [0.3, -1.7]), total
    join = np.stack if name == "stack" else np.concatenate
    return getattr(lazy, name)([other, tensor], axis), join([values, array], axis)


@st.composite
def expressions(draw):
    shape = draw(array_shapes(min_dims=1, max_dims=3, min_side=3, max_side=7))
    tensor, array = leaf(draw, shape, draw(st.sampled_from(["f2", "f4", "f8", "i4"])))
    for _ in range(draw(st.integers(1, 4))):
        tensor, array = step(draw, tensor, array)
        array = np.asarray(array)
    return tensor, array


def assert_same(found, expected):
    found, expected = np.asarray(found), np.asarray(expected)
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    assert found.tobytes() == expected.tobytes()


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(streaming, "BLOCK", 64)
    monkeypatch.setattr(streaming, "BLOCK_ACROSS", 160)
    monkeypatch.setattr(structural, "BAND", 400)


@given(expression=expressions(), data=st.data())
def test_an_expression_and_any_slice_of_it_are_numpys(expression, data):
    tensor, array = expression
    assert_same(tensor.numpy(), array)
    index = data.draw(basic_indices(array.shape))
    assert_same(tensor[index], array[index])


@pytest.mark.parametrize("format", READERS)
@given(expression=expressions())
def test_an_expression_goes_through_every_writer(format, small_blocks, expression):
    tensor, array = expression
    assert_same(READERS[format](written({"w": tensor}, format=format)), array)


@given(expression=expressions())
def test_convert_stats_and_diff_stream_an_expression(small_blocks, expression):
    tensor, array = expression
    file = io.BytesIO()
    ptfile.convert({"w": tensor}, file, format="safetensors")
    assert_same(READERS["safetensors"](file.getvalue()), array)
    assert ptfile.diff({"w": tensor}, {"w": array}).ok
    (row,) = ptfile.stats({"w": tensor}).tensors
    assert row.norm == pytest.approx(np.linalg.norm(array.astype("f8").reshape(-1)))
    assert row.zeros == (array == 0).sum()


def test_a_folded_adapter_and_fused_projections_give_torchs_outputs():
    q, k, up, down = (torch.randn(*shape).bfloat16() for shape in [(8, 8)] * 2 + [(8, 1), (1, 8)])
    delta = lazy.matmul(stored(up), stored(down))
    folded = lazy.cast(lazy.weighted_sum([stored(q), delta], [1, 2]), torch.bfloat16)
    layer = torch.nn.Linear(8, 16, bias=False, dtype=torch.bfloat16)
    layer.load_state_dict(torch.load(io.BytesIO(written({"weight": lazy.concat([folded, k])}))))
    expected = torch.cat([(q.float() + 2 * up.float() @ down.float()).bfloat16(), k])
    assert torch.equal(layer(torch.eye(8).bfloat16()), expected.T)


@pytest.mark.parametrize("shape", [(1, 1, 1), (5, 3, 64), (7, 16, 201), (0, 2, 3), (2, 0, 3)])
def test_a_product_is_summed_in_order_whatever_its_shape(shape):
    rows, inner, width = shape
    left, right = torch.randn(rows, inner), torch.randn(inner, width)
    expected = sum(map(torch.outer, left.T, right), torch.zeros(rows, width))
    assert_same(lazy.matmul(left, right), expected)


def test_building_reads_nothing_and_a_slice_is_saved_without_the_rest():
    file = CountingFile(saved(torch.randn(1000, 1000)))
    tensor = ptfile.open(file)["tensor"]
    before = file.count
    column = lazy.slice(lazy.reshape(tensor, (500, -1)), np.s_[:, 3])
    assert file.count == before
    assert len(written(column)) < 4000


def test_a_damaged_source_is_an_error_even_outside_the_slice():
    values = torch.randn(100_000)
    tensor = ptfile.open(flipped(saved(values), values.numpy()[-2:]))["tensor"]
    with pytest.raises(ptfile.ChecksumError):
        ptfile.save({"w": lazy.slice(tensor, np.s_[:50_000])}, "w.safetensors")


def test_a_function_runs_once_for_a_tensor_and_its_result_is_then_let_go():
    runs = []

    def fill():
        runs.append(1)
        return np.ones(2 << 20, "f4")

    tree = {str(n): lazy.call(fill, shape=(2 << 20,), dtype="float32") for n in range(12)}
    assert not runs
    tracemalloc.start()
    ptfile.save(tree, "ones.safetensors", threads=2)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(runs) == 12 and peak < 40 << 20


def test_a_cast_refuses_what_does_not_fit():
    wide = np.array([1e9, 1e-9])
    with pytest.raises(ptfile.UnsupportedError, match=r"too large for float16.*bfloat16"):
        lazy.cast(wide, np.float16).numpy()
    assert lazy.cast(wide, np.float16, accept="overflow").numpy().tolist() == [np.inf, 0]
    for values in ([128], [np.nan], [-129.0]):
        with pytest.raises(ptfile.UsageError, match="int8 cannot"):
            lazy.cast(np.array(values), "int8").numpy()


MATRIX = np.ones((2, 3), "f4")
MISTAKES = {
    "too many entries": lambda: lazy.slice(MATRIX, (0, 0, 0)),
    "no slice of axis 1": lambda: lazy.slice(MATRIX, np.s_[:, 3]),
    "no slice of axis 0": lambda: lazy.slice(MATRIX, [0, 1]),
    "no 2 equal parts": lambda: lazy.split(MATRIX, 2, axis=1),
    "do not make up": lambda: lazy.split(MATRIX, [3, -1]),
    "no order": lambda: lazy.permute(MATRIX, (0, 0)),
    "no axis 2": lambda: lazy.concat([MATRIX], 2),
    "cannot take the shape": lambda: lazy.reshape(MATRIX, (4, -1)),
    "one dtype": lambda: lazy.stack([MATRIX, MATRIX.astype("f2")]),
    "one shape but for axis 0": lambda: lazy.concat([MATRIX, MATRIX.T]),
    "one shape:": lambda: lazy.weighted_sum([MATRIX, MATRIX[0]], [1, 1]),
    "as many finite weights": lambda: lazy.weighted_sum([MATRIX], [1, 1]),
    "one or more": lambda: lazy.concat([]),
    "can be multiplied": lambda: lazy.matmul(MATRIX, MATRIX),
    "is not real": lambda: lazy.matmul(MATRIX, MATRIX.T.astype("c8")),
    "not a plain dtype": lambda: lazy.cast(MATRIX, "qint8"),
    "str is no tensor": lambda: lazy.cast("w", "float32"),
    "not dense": lambda: lazy.cast(stored(torch.eye(2).to_sparse()), "float32"),
    "no values": lambda: lazy.cast(torch.empty(2, device="meta"), "float32"),
    "was promised": lambda: lazy.call(np.sum, MATRIX, shape=(1,), dtype="float32").numpy(),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_an_error_that_names_it(message):
    with pytest.raises(ptfile.Error, match=message):
        MISTAKES[message]()


def test_other_libraries_lazy_arrays_are_saved_a_part_at_a_time(monkeypatch):
    monkeypatch.setattr(structural, "BAND", 3 << 20)
    values = np.arange(3_000_000, dtype="f4").reshape(300, -1)
    taken = []

    class Sliceable:
        def __init__(self):
            self.shape, self.dtype = values.shape, values.dtype

        def __getitem__(self, index):
            taken.append(values[index].size)
            return values[index]

    with h5py.File("a.h5", "w") as file:
        file["w"], file["step"] = values.astype(">f4"), 7
        tree = {"h5": file, "dask": dask.array.from_array(values, 150) * 1, "own": Sliceable()}
        tree["zarr"] = zarr.array(values)
        result = torch.load(io.BytesIO(written(tree)))
        assert_same(READERS["safetensors"](written(file, format="safetensors")), values)
    for found in (result["h5"]["w"], result["dask"], result["own"], result["zarr"]):
        assert_same(found.numpy(), values)
    assert result["h5"]["step"] == 7 and max(taken) < 1 << 20 and sum(taken) == values.size


@pytest.mark.parametrize("chunks", [(700, 900), (700, 400), (90, 70), ((1, 0, 1999), (899, 1))])
@pytest.mark.parametrize("axes", [(0, 1), (1, 0)])
def test_each_chunk_of_a_dask_array_is_computed_once(chunks, axes, monkeypatch):
    monkeypatch.setattr(structural, "BAND", 2 << 20)
    values, computed = np.arange(1_800_000, dtype="f4").reshape(2000, 900), []

    def doubled(block):
        computed.append(block.size)
        return 2 * block

    array = dask.array.from_array(values, chunks).map_blocks(doubled, meta=values[:0, :0])
    found = READERS["zip"](written({"w": lazy.permute(array, axes)}))
    assert_same(found, 2 * values.transpose(axes))
    assert sum(computed) == values.size


def run_with_overtaking(work, *_):
    """`jobs.run` as two threads may do it: the third box is produced before the second."""
    work = list(work)
    _, second, third, *_ = (job for job in work if job.size >= jobs.BATCH_BYTES)
    early = None
    for job in work:
        if job is second and third.produce:
            early = third.produce()
        result = early if job is third else job.produce and job.produce()
        if job.consume:
            job.consume(result)


@pytest.mark.parametrize("chunks", [(700, 900), None], ids=["tiles", "bands"])
def test_a_box_that_overtakes_another_has_no_chunk_computed_again(chunks, monkeypatch):
    monkeypatch.setattr(structural, "BAND", 700 * 900 * 4)
    monkeypatch.setattr(jobs, "run", run_with_overtaking)
    values, first_rows = np.arange(1_800_000, dtype="f4").reshape(2000, 900), []

    class Costly:
        shape, dtype = values.shape, values.dtype

        def __getitem__(self, index):
            first_rows.append(index[0].start)
            return values[index]

    Costly.chunks = chunks
    found = READERS["zip"](written({"w": lazy.slice(Costly(), np.s_[:, 1:])}))
    assert np.array_equal(found, values[:, 1:])
    assert first_rows == [0, 700, 1400]


def test_chunks_that_lie_side_by_side_are_not_held_together(monkeypatch):
    monkeypatch.setattr(structural, "BAND", 1 << 20)
    array = zarr.full((512, 1 << 15), 3, chunks=(512, 512), dtype="f4")
    tracemalloc.start()
    ptfile.save({"w": array}, "a.pt", threads=1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < array.nbytes / 4 and torch.load("a.pt")["w"].eq(3).all()


def test_a_dtype_is_spelled_as_in_numpy_too():
    for spelling in ("f4", "<i2", "half", float, int, np.dtype(">f8")):
        assert lazy.cast(np.ones(2), spelling).dtype == np.dtype(spelling).name
    for spelling in ("float", "U4", "f4,(", None, object):
        with pytest.raises(ptfile.Error, match="not a plain dtype"):
            lazy.cast(np.ones(2), spelling)


def test_a_mapping_that_reads_its_values_anew_is_saved():
    np.savez("a.npz", a=np.ones(2), b=np.zeros(3))
    with np.load("a.npz") as arrays:
        result = torch.load(io.BytesIO(written({"x": arrays})))
    assert {name: t.tolist() for name, t in result["x"].items()} == {"a": [1, 1], "b": [0, 0, 0]}


def test_dask_computes_on_a_tensor_and_the_result_is_saved():
    values = torch.randn(40, 30)
    with ptfile.open(put("a.pt", saved({"w": values}))) as checkpoint:
        blocks = dask.array.from_array(lazy.permute(checkpoint["w"], (1, 0)), chunks=16)
        ptfile.save({"w": abs(blocks), "same": dask.array.from_array(checkpoint["w"])}, "b.pt")
    result = torch.load("b.pt")
    assert torch.equal(result["w"], values.T.abs()) and torch.equal(result["same"], values)


def test_each_function_has_an_example_that_runs():
    failed, attempted = doctest.testmod(lazy, extraglobs={"np": np, "lazy": lazy})
    assert (failed, attempted) == (0, len(lazy.__all__))


def test_the_pruning_example_zeroes_the_smallest_values_of_each_matrix():
    state = {"w": torch.tensor([[1, -4], [3, -2]], dtype=torch.bfloat16), "b": torch.arange(2.0)}
    torch.save(state, "model.pt")
    runpy.run_path(ROOT / "examples" / "prune.py")["main"]("model.pt", "pruned.pt", "0.5")
    pruned = torch.load("pruned.pt")
    assert pruned["w"].tolist() == [[0, -4], [3, 0]] and pruned["b"].tolist() == [0, 1]
