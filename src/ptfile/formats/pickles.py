"""Plain pickles, as `pickle.dump` and dill write them, and joblib's, with arrays in between."""

from __future__ import annotations

from math import prod
from typing import TYPE_CHECKING, Any

from ptfile.errors import UnsupportedError
from ptfile.formats.contract import Choices, Contents, ReaderContext
from ptfile.formats.dialect import FileDialect
from ptfile.formats.foreign import paddle
from ptfile.limits import exceeded
from ptfile.pickling.machine import Machine
from ptfile.pickling.opaque import Opaque
from ptfile.pickling.stream import Stream
from ptfile.rebuild.arrays import array_in
from ptfile.sources.base import Source
from ptfile.sources.records import Record
from ptfile.tensors.base import checked_shape

if TYPE_CHECKING:
    from ptfile.formats.segments import Segment


class _PickleDialect(FileDialect):
    def __init__(self, opening: ReaderContext, file: str) -> None:
        super().__init__(opening, file)
        self.arrays: list[Record] = []
        self._depth = 0

    def build(self, machine: Machine, target: Any, state: Any) -> Any:
        # scikit-learn once carried joblib as sklearn.externals.joblib.
        name = target.class_.rpartition("joblib.")[2] if isinstance(target, Opaque) else ""
        if name == "numpy_pickle.NumpyArrayWrapper":
            return self._joblib_array(machine.stream, state)
        if name in ("numpy_pickle.NDArrayWrapper", "numpy_pickle.ZNDArrayWrapper"):
            raise UnsupportedError("joblib before 0.10 kept arrays in side files; open those")
        return super().build(machine, target, state)

    def _joblib_array(self, stream: Stream, state: Any) -> Any:
        dtype, shape = state["dtype"], checked_shape(state["shape"])
        if isinstance(dtype, Opaque):
            raise UnsupportedError("a joblib array has a dtype whose size cannot be told")
        if dtype.hasobject:
            return self._joblib_objects(stream)
        if state.get("numpy_array_alignment_bytes") is not None:
            stream.take(stream.take(1)[0])
        nbytes = prod(shape) * dtype.itemsize
        stream.source.require(stream.tell() + nbytes)
        record = Record(stream.source, stream.tell(), nbytes, f"array at {stream.tell()}")
        stream.skip(nbytes)
        self.arrays.append(record)
        return array_in(record, dtype, shape, state["order"] == "F", state.get("subclass"))

    def _joblib_objects(self, stream: Stream) -> Any:
        if self._depth >= self.limits.wrappers:
            problem = f"pickles lie more than {self._depth} deep in one another"
            raise exceeded(self.limits, "wrappers", problem)
        self._depth += 1
        try:
            return self.load(stream)
        finally:
            self._depth -= 1


def read(source: Source, opening: ReaderContext) -> Contents:
    stream, dialect = Stream(source, opening.limits), _PickleDialect(opening, source.name)
    tree = dialect.load(stream)
    paddle.restore(tree, opening.work)
    contents = Contents(
        "pickle",
        tree,
        storages=dialect.arrays,
        end=stream.tell(),
        inline=[Record(source, 0, stream.tell(), "")],
        traits=["joblib"] if dialect.arrays else [],
    )
    return dialect.add_findings(contents)


def segments(tree: Any, choices: Choices) -> list[Segment]:
    """For `pickle.load`, and so for `joblib.load` too."""
    from ptfile.formats.torch.plain_pickler import PlainPickle

    if paddle.is_marked(tree):
        tree = paddle.as_stored(tree)
    return PlainPickle(tree, keep=choices.keep).segments()
