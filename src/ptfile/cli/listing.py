"""What `ptfile ls` prints. It needs neither click nor NumPy."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from typing import Any

from ptfile.cli import terminal
from ptfile.cli.arguments import source_of
from ptfile.operations.open import open as open_checkpoint
from ptfile.sources.records import Record
from ptfile.tensors.base import Tensor
from ptfile.tensors.ties import aliases, distinct
from ptfile.text import byte_size, counted, natural_order, shape_text
from ptfile.trees.patterns import Filters, Globs

_COLUMNS = (
    ("", "<", None),
    ("", "<", "cyan"),
    ("", "<", "green"),
    ("", ">", None),
    ("", "<", "dim"),
)
_LAYOUT_COLUMNS = (
    ("name", "<", None),
    ("dtype", "<", "cyan"),
    ("shape", "<", "green"),
    ("size", ">", None),
    ("strides", "<", "green"),
    ("offset", ">", None),
    ("storage", "<", None),
    ("", "<", "dim"),
)


def list_tensors(
    file: str,
    join: bool = False,
    include: Globs = None,
    exclude: Globs = None,
    as_json: bool = False,
    layout: bool = False,
    sort: str | None = None,
    **options: Any,
) -> None:
    source = source_of(file, join, options.get("storage_options"))
    with open_checkpoint(source, **options) as opened:
        tensors = opened._filtered(Filters(include, exclude))
        unnamed = distinct(tensor for _, tensor in opened._unnamed())
    ties = aliases(tensors)
    labels = _storage_labels(tensors.values()) if layout else {}
    if sort:
        names = sorted(tensors, key=natural_order)
        if sort == "size":
            names.sort(key=lambda name: -tensors[name].nbytes)
        tensors = {name: tensors[name] for name in names}
    if as_json:
        entries = [_as_json(name, tensor, ties.get(name)) for name, tensor in tensors.items()]
        if layout:
            entries = [entry | _place(tensors[entry["name"]], labels) for entry in entries]
        terminal.print_json(entries)
    else:
        rows = [_row(name, tensor, name in ties) for name, tensor in tensors.items()]
        if layout:
            rows = [(*r[:-1], *_place_cells(r[0], tensors[r[0]], labels), r[-1]) for r in rows]
        terminal.table(rows, _LAYOUT_COLUMNS if layout else _COLUMNS, optional=("size", "dtype"))
        once = [tensor for name, tensor in tensors.items() if name not in ties]
        total = [
            counted(len(tensors), "tensor") + (f" ({len(ties):,} tied)" if ties else ""),
            counted(sum(tensor.size for tensor in once), "parameter"),
            byte_size(sum(tensor.nbytes for tensor in once)),
        ]
        if any(tensor.encoding for tensor in once):
            total.append(f"{byte_size(sum(tensor._stored_bytes() for tensor in once))} stored")
        terminal.say(", ".join(total), "bold")
        if any(t.dtype.itemsize == 1 or t.dtype.name.endswith("int32") for t in once):
            from ptfile.trees.quantizers import looks_quantized

            if looks_quantized(tensors):
                terminal.note("codes and scales are counted as stored; --densify lists the weights")
    if unnamed:
        size = byte_size(sum(tensor.nbytes for tensor in unnamed))
        terminal.note(f"not listed: {counted(len(unnamed), 'unnamed tensor')}, {size}; see --all")


def _row(name: str, tensor: Tensor, is_tied: bool) -> tuple[str, ...]:
    notes = ["tied"] if is_tied else []
    if tensor.layout != "strided":
        notes.append(tensor.layout)
    if tensor.encoding:
        notes.append(f"{tensor.encoding}, {byte_size(tensor._stored_bytes())} stored")
    if tensor.storage is None and tensor._fault():
        notes.append("meta" if tensor.device == "meta" else "shard only")
    size = byte_size(tensor.nbytes)
    return name, tensor.dtype.name, shape_text(tensor.shape), size, " ".join(notes)


def _storage_labels(tensors: Iterable[Tensor]) -> dict[Record, str]:
    """Each storage's key. Shards use the same keys, so a second storage "0" is "0#2"."""
    labels: dict[Record, str] = {}
    uses: Counter[str] = Counter()
    for tensor in tensors:
        if (record := _viewed(tensor).storage) is not None and record not in labels:
            key = record.key
            uses[key] += 1
            labels[record] = key if key and uses[key] == 1 else f"{key}#{uses[key]}"
    return labels


def _viewed(tensor: Tensor) -> Tensor:
    """A quantized tensor lies where its integers do."""
    return tensor._parts()[0] if tensor.dtype.kind == "q" and tensor._is_compound else tensor


def _place(tensor: Tensor, labels: dict[Record, str]) -> dict[str, Any]:
    view = _viewed(tensor)
    record = view.storage
    return {
        "strides": view.strides,
        "offset": view.offset,
        "storage": record and labels[record],
        "storage_bytes": record and record.nbytes,
    }


def _place_cells(name: str, tensor: Tensor, labels: dict[Record, str]) -> tuple[str, str, str]:
    strides, offset, storage, nbytes = _place(tensor, labels).values()
    # In safetensors a storage has its tensor's name, which a terminal has no room to repeat.
    label = "" if storage == name and terminal.is_terminal() else f"{storage} "
    return (
        "-" if strides is None else shape_text(strides),
        "-" if offset is None else str(offset),
        "-" if storage is None else f"{label}({byte_size(nbytes)})",
    )


def _as_json(name: str, tensor: Tensor, tied_to: str | None) -> dict[str, Any]:
    return {
        "name": name,
        "dtype": tensor.dtype.name,
        "shape": tensor.shape,
        "nbytes": tensor.nbytes,
        "layout": tensor.layout,
        "device": tensor.device,
        "tied_to": tied_to,
        "encoding": tensor.encoding,
        "stored_bytes": tensor._stored_bytes(),
    }
