"""Uses every documented member. test_public_face.py gives it to the type checkers, and runs it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, assert_type

import numpy as np

import ptfile


def checkpoint(path: Path) -> list[object]:
    with ptfile.open(path, key="state_dict", limits=ptfile.Limits(nesting=50)) as opened:
        assert_type(opened, ptfile.Checkpoint)
        mapping: Mapping[str, ptfile.Tensor] = opened
        assert_type(opened.format, str)
        assert_type(opened["head.weight"], ptfile.Tensor)
        found: list[object] = [opened.tree["head.weight"], opened.paths["head.weight"][0]]
        found += [opened.metadata.get("note"), list(mapping), *dense(opened["head.weight"])]
    opened.close()
    return found


def dense(t: ptfile.Tensor) -> list[object]:
    assert_type(t.dtype, ptfile.DType)
    assert_type(t.dtype.name, str)
    assert_type(t.shape, tuple[int, ...])
    assert_type(t.ndim + t.size + t.nbytes + t.dtype.itemsize, int)
    assert_type(t.requires_grad, bool)
    found: list[object] = [t.layout.upper(), t.device.upper(), t.attributes.get("note")]
    found += [t.strides, t.offset, t.numpy().sum(), t[0, 1:], np.asarray(t), np.dtype(t.dtype)]
    found += [t.numpy("float32").mean(), t.numpy(np.float64).sum(), t.torch().shape]
    if t.storage is not None:
        found += [t.storage.key, t.storage.nbytes + 1, t.storage.file_offset]
    return found


def sparse(coo: ptfile.Tensor, csr: ptfile.Tensor, csc: ptfile.Tensor) -> list[object]:
    assert_type(coo.components["values"], ptfile.Tensor)
    parts: list[ptfile.Tensor] = [coo.values, coo.indices, csr.crow_indices, csr.col_indices]
    return [*parts, csc.ccol_indices, csc.row_indices, coo.to_dense().sum(), csr.to_scipy()]


def quantized(t: ptfile.Tensor) -> list[object]:
    axis: int | None = t.axis
    return [t.dequantize().sum(), t.scale * 2, t.zero_point + 1, axis]


def chunked(t: ptfile.Tensor) -> list[tuple[int, tuple[int, ...]]]:
    return [(offsets[0], part.shape) for offsets, part in t.shards]


def opaque(value: ptfile.Opaque) -> list[object]:
    assert_type(value.class_, str)
    value.note = "new"
    del value.note
    found: list[object] = [value.args_, value.kwargs_, value.state_, value.items_, value.lr]
    if value.items_:
        found += [value[0], len(value), 0 in value, list(value)]
    return found


def trees(path: Path) -> list[object]:
    tree = ptfile.load(path, framework="numpy", progress=lambda done, total: None)
    weights = {"w": np.ones((2, 3), np.float32)}
    ptfile.save(weights, "a.bin", format="safetensors", objects="error", metadata={"a": "b"})
    ptfile.save(weights, Path("shards"), dtype="bfloat16", max_shard_size="5GB", tied="drop")
    with ptfile.open(path) as opened:
        ptfile.convert(opened, "b.pt", format="zip", objects="plain", tied="copy")
        found: list[object] = [ptfile.diff(opened, weights), ptfile.show(opened)]
    found += [ptfile.stats(weights), ptfile.show([weights["w"]]), ptfile.convert(weights, "c.npz")]
    return [*found, ptfile.flatten(tree).keys(), ptfile.plain(tree), *opaque(tree["args"])]


def ports(path: Path) -> list[object]:
    layers = ptfile.load(
        path,
        key="state_dict",
        include=["layers"],
        exclude="*.2.bias",
        strip_prefix="layers.",
        rename={"weight$": "kernel"},
        reindex=True,
        transpose=[("*.kernel", (1, 0))],
        dtype="bfloat16",
        keep_dtype="*.bias",
    )
    mapped = ptfile.load(path, map={"version": 1, "tensors": []}, framework="torch", device="meta")
    return [layers["1.kernel"], mapped["state_dict.head.weight"]]


def common(report: ptfile.Report) -> tuple[str, bool, dict[str, Any]]:
    return report.file, report.ok, report.to_dict()


def problems(found: tuple[ptfile.Problem, ...]) -> list[tuple[str, str, tuple[str, ...]]]:
    return [(problem.kind, problem.message, problem.tensors) for problem in found]


def verify(path: Path) -> list[object]:
    r = assert_type(ptfile.verify(path), ptfile.VerifyReport)
    return [common(r), r.format, r.tensors, r.nbytes, r.checksums, problems(r.problems), r.notes]


def scan(path: Path) -> list[object]:
    r = assert_type(ptfile.scan(path, allow=["argparse.*"]), ptfile.ScanReport)
    names = r.allowed + r.accepted + r.foreign + r.dangerous
    return [common(r), r.format, names, r.has_code, problems(r.problems), r.weights_only, r.reasons]


def info(path: Path) -> list[object]:
    r = assert_type(ptfile.info(path), ptfile.InfoReport)
    totals: list[ptfile.Totals] = [r.unnamed, *r.by_dtype.values(), *r.by_key.values()]
    found: list[object] = [(t.tensors, t.parameters, t.nbytes) for t in totals]
    found += [r.format, r.wrappers, r.writer, r.file_bytes, r.tensors, r.parameters, r.nbytes]
    return [*found, common(r), r.ties, r.devices, r.unused_bytes, r.model_key, r.metadata]


def show(path: Path) -> list[object]:
    r = assert_type(ptfile.show(path, "args", depth=2), ptfile.ShowReport)
    return [common(r), r.text.splitlines(), r.value]


def stats(path: Path) -> list[object]:
    r = assert_type(ptfile.stats(path, sort="max"), ptfile.StatsReport)
    t = assert_type(r.tensors[0], ptfile.TensorStats)
    found: list[object] = [t.name, t.dtype, t.shape, t.size, t.min, t.max, t.mean, t.std, t.norm]
    return [*found, t.zeros, t.nan, t.inf, t.histogram, common(r), r.skipped]


def diff(path: Path) -> list[object]:
    r = assert_type(ptfile.diff(path, path, atol=1e-3, rtol=0), ptfile.DiffReport)
    changed: tuple[ptfile.TensorDifference, ...] = r.changed
    values: tuple[ptfile.ValueDifference, ...] = r.values
    found: list[object] = [common(r), r.other, r.compared, r.prefixes, r.added, r.removed]
    found += [(t.name, t.dtypes, t.shapes, t.differing, t.max_abs, t.max_rel) for t in changed]
    return [*found, *((v.name, v.change, v.a, v.b) for v in values)]


def convert(path: Path) -> list[object]:
    r = ptfile.convert(path, "hub", rename=["head=out"], max_shard_size="5GB", metadata={"a": "b"})
    assert_type(r, ptfile.ConvertReport)
    t = assert_type(r.tensors[0], ptfile.Written)
    c = assert_type(r.changes[0], ptfile.Change)
    found: list[object] = [t.name, t.source_name, t.dtype, t.shape, c.kind, c.name, c.detail]
    found += [common(r), r.target, r.format, r.outputs, r.nbytes, r.lost, problems(r.problems)]
    return [*found, r.model_key, r.dry_run, r.skipped]


def batch(path: Path) -> list[object]:
    results = ptfile.batch(ptfile.info, [path, "missing.pt"], on_result=lambda result: None)
    return [problems(r.problems) for r in results if isinstance(r, ptfile.Failure)]


ERRORS: list[type[ptfile.Error]] = [
    ptfile.NotACheckpointError,
    ptfile.CorruptError,
    ptfile.TruncatedError,
    ptfile.ChecksumError,
    ptfile.UnsupportedError,
    ptfile.LimitError,
    ptfile.UsageError,
]
WARNING: type[Warning] = ptfile.FileWarning
