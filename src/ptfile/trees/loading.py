"""Reads all the tensors of a tree into memory, so that those which share a storage share memory."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING, Any

from ptfile.errors import Error
from ptfile.sources import jobs
from ptfile.sources.checked import finish_checks
from ptfile.sources.jobs import Job, Progress
from ptfile.sources.reader import Reader
from ptfile.tensors import source_info
from ptfile.tensors.base import PLAIN, Array, Tensor, whole
from ptfile.tensors.memory import Loader
from ptfile.tensors.nested import NestedTensor
from ptfile.tensors.source_info import SourceInfo
from ptfile.tensors.strided import ArrayTensor, StridedTensor, views_in
from ptfile.trees.graph import Graph

if TYPE_CHECKING:
    from ptfile.tensors.computed_buffers import ComputedBuffers


class Loading:
    def __init__(
        self,
        graph: Graph,
        reader: Reader,
        holding: ComputedBuffers | None,
        *,
        mmap: bool,
        arrays: bool,
    ) -> None:
        self.graph, self._reader, self._holding = graph, reader, holding
        self._assembled: list[Tensor] = []
        self._composite: list[Tensor] = []
        views: dict[int, StridedTensor] = {}
        to_arrays: set[int] = set()
        for number, tensor in graph.tensors.items():
            if type(tensor) is StridedTensor:
                views[number] = tensor
                if arrays and tensor.dtype.kind in "fiubc":
                    to_arrays.add(number)
            elif tensor._is_meta:
                continue
            elif fault := tensor._fault():
                raise tensor._mark(fault)
            elif not tensor._is_compound:
                self._assembled.append(tensor)
            else:
                self._composite.append(tensor)
                views |= {id(part): part for part in views_in(tensor)}
        # A tensor that stays one must get a record in memory, even if it also becomes an array.
        staying = graph.hashed.keys() | {id(p) for t in self._composite for p in views_in(t)}
        self._both = [views[number] for number in staying & to_arrays]
        twins = [tensor._copy() for tensor in self._both]
        self._twins = dict(zip(map(id, twins), self._both, strict=True))
        to_arrays -= staying
        to_arrays.update(self._twins)
        held = holding.buffers if holding else {}
        self._loader = Loader([*views.values(), *twins], to_arrays, reader, held, mmap=mmap)
        self.arrays = self._loader.arrays

    def run(self, threads: int | None, progress: Progress | None) -> None:
        records = list(self._loader.records)
        total = sum([record.nbytes for record in records]) + sum(t.nbytes for t in self._assembled)
        if self._holding:
            progress = self._holding.fill(threads, progress, total)
        remote = any([r.source.remote for r in records] + [t._is_remote() for t in self._assembled])
        work = chain(self._loader.jobs(), self._assembly_jobs())
        jobs.run(work, jobs.thread_count(threads, remote=remote), progress, total, ordered=False)
        parts = {record for tensor in self._assembled for record in tensor._records()}
        self._reader.finish_all(threads)
        if self._reader.checks:
            finish_checks(chain(records, parts))
        self._loader.finish()
        for twin, original in self._twins.items():
            self.arrays[id(original)] = self.arrays.pop(twin)
        for tensor in self._composite:
            _check_loaded(tensor, self._reader)

    def _assembly_jobs(self) -> Iterator[Job]:
        def assemble(tensor: Tensor) -> None:
            try:
                self.arrays[id(tensor)] = tensor._array(whole(tensor.shape), self._reader)
            except Error as error:
                raise tensor._mark(error) from None

        return (Job(t.nbytes, partial(assemble, t), alone=True) for t in self._assembled)

    def as_numpy(self, home: SourceInfo | None) -> Any:
        graph, arrays = self.graph, self.arrays
        packed: dict[int, Array | Tensor] = {}
        for tensor in self._assembled:
            tensor._form = tensor._form._replace(original=None)
            if tensor.dtype.kind in "qp":
                packed[id(tensor)] = ArrayTensor(arrays[id(tensor)], tensor.dtype)
        tree = graph.replace(arrays | packed if packed else arrays)
        for number, tensor in graph.tensors.items():
            is_special = tensor._form is not PLAIN or tensor.requires_grad or number in graph.hashed
            if is_special and number in arrays:
                source_info.remember_form(arrays[number], tensor, is_key_too=number in graph.hashed)
        if home:
            for array in arrays.values():
                source_info.remember(array, home)
        return tree


def _check_loaded(tensor: Tensor, reader: Reader) -> None:
    if isinstance(tensor, NestedTensor):
        tensor._found = None  # any that were made before are views of the file
    try:
        tensor._validate(reader)
    except Error as error:
        raise tensor._mark(error) from None
