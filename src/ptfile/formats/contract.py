"""The contract between ptfile and a format: a `Format` row, an `ReaderContext` in, `Contents` out.

A format's module has

    read(source_or_folder, opening) -> Contents    puts lazy tensors on records, and reads none
    segments(tree, choices) -> list[Segment]       if the row has `holds`; refuses what cannot be held
    flatten(names, limits, simplify, accepted)     if it holds nesting, which it makes from names
    name_in_index(tensors) -> dict[str, str]       if an index of its shards spells names otherwise
    recognise(source, opening) -> bool             if the row has `recognises`
    claims(folder, names, opening) -> Claims       if the row has `markers` or `defaults`
    join(files, opening, name) -> Contents | None  if the row has `joins`

It imports neither the table nor the opener. Whatever lies inside it is read through the `ReaderContext`.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias

from ptfile.errors import Error
from ptfile.formats.layout import USUAL, Layout
from ptfile.limits import Allowance, Limits
from ptfile.pickling.machine import Dialect
from ptfile.pickling.stream import Stream
from ptfile.sources.base import Source
from ptfile.sources.folders import Archive, Folder
from ptfile.sources.records import Record, lose_overlapping
from ptfile.tensors.base import Tensor

HEAD = 512  # the bytes that `magic` is given


class FormatCapabilities(NamedTuple):
    """What a format that can be written has room for. One with ties holds any tree as it is."""

    file_name: str  # in a model folder; shards and their index are named after it
    nesting: bool = False  # containers and plain values; without it, tensors by name alone
    ties: bool = False
    metadata: bool = False
    layout: tuple[str, ...] = ()  # the fields of `Layout` that may be chosen


class Format(NamedTuple):
    """A row of the table. One with `magic` or `recognises` reads a file; any other, a folder."""

    name: str
    module: str  # below ptfile.formats, and imported at its first use
    suffixes: tuple[str, ...] = ()  # for searching folders and for targets; never for detection
    magic: Callable[[bytes], bool] | None = None  # a sure test of the head
    markers: tuple[str, ...] = ()  # globs on the names of the files that `claims` is shown
    holds: FormatCapabilities | None = None  # None: read only
    recognises: bool = False  # `recognise` is asked about a whole file that no magic settles
    defaults: tuple[str, ...] = ()  # files by which a directory is this format, without a listing
    # A wrapper holds other files. A file of values may have nothing to do with a model.
    role: Literal["weights", "wrapper", "values"] = "weights"
    owns: str = ".*"  # a regular expression for its own files' names in a claimed subfolder
    # Another framework's. In a folder it gives way to torch's weights, and hides only its fellows.
    is_foreign: bool = False
    holds_code: bool = False  # for its own loader, so `scan` tries `recognise` under any name
    joins: bool = False  # its files say how a list of them makes a whole


class Claim(NamedTuple):
    """One checkpoint in a folder: a subfolder ("a/b/", or "" for all), or a file and its fellows."""

    path: str
    fellows: Collection[str] = ()


Claims: TypeAlias = Iterable[Claim]


class Choices(NamedTuple):
    """What a writer is told besides the tree."""

    metadata: Mapping[str, str] = {}
    keep: bool = False  # write objects back as they were read
    layout: Layout = USUAL


class QuantizingNode(NamedTuple):
    """A node of a graph whose operator makes or takes quantized values."""

    operator: str
    scope: str  # the prefix of the names of its graph's tensors
    inputs: tuple[str, ...]
    output: str
    attributes: Mapping[str, int]


class GraphWiring(NamedTuple):
    """What a graph's nodes say about its tensors."""

    constant_nodes: set[str]  # the tensors that lie in a node, and not among the initializers
    layer_inputs: set[str]  # what operators with weights take, without the prefix of a subgraph
    aliases: dict[str, str]  # the input of each Identity node, by its output


class Contents(NamedTuple):
    """All that a reader says. A parent merges its children's with `including`, or drops them."""

    format: str
    tree: Any
    metadata: Mapping[str, Any] = {}  # plain values; text alone, unless it `is_foreign`
    storages: Sequence[Record] = ()  # where tensor data lies
    end: int | None = None  # where it stops, if something else could follow
    inline: Sequence[Record] = ()  # pickles, which hold values among their structure
    side_records: Sequence[Record] = ()  # an archive's members that nothing has read
    unread: Sequence[tuple[Source, int]] = ()  # where bytes follow a checkpoint
    wrappers: Sequence[str] = ()  # outermost first
    writer: Sequence[str] = ()  # the program that wrote this very container
    traits: Sequence[str] = ()  # what else `info` tells of how it was written
    cautions: Sequence[str] = ()  # warnings, which a parent that knows better drops
    unnamed_weights: Sequence[Tensor] = ()  # they have no name, yet the model computes with them
    quantizing_nodes: Sequence[QuantizingNode] = ()
    graph: GraphWiring | None = None
    files: Mapping[
        str, Source
    ] = {}  # a GGUF or ONNX model's, by what it calls them; the first is ""
    shards: Sequence[str] = ()  # the files that it names, if it is an index
    passed_over: Sequence[str] = ()  # weights in the same folder or archive that were not read
    doubtful: Sequence[Record] = ()  # files beside it with a foreign suffix, but not the content
    is_foreign: bool = False  # some of it is another framework's, and so is the metadata
    has_code: bool = False
    code: Sequence[str] = ()  # what a foreign format's own loader could run, as `scan` says it
    has_faults: bool = False  # a tensor that is on none of `storages` is known to be damaged
    is_fragment: bool = False  # it says that it is one of a model's files, and was read alone
    torch_objection: str = ""  # why torch.load would refuse this layout of its own container
    took_member: bool = False  # the caller's `member` chose it
    step: object = None  # of training, where the files have it and the tree leaves it out

    def including(self, *parts: Contents) -> Contents:
        """With what the checkpoints inside it have found."""
        if not parts:
            return self
        every = (self, *parts)
        return self._replace(
            storages=[record for each in every for record in each.storages],
            inline=[record for each in every for record in each.inline],
            side_records=[record for each in every for record in each.side_records],
            unread=[place for each in every for place in each.unread],
            wrappers=[name for each in every for name in each.wrappers],
            traits=list(dict.fromkeys(trait for each in every for trait in each.traits)),
            cautions=[caution for each in every for caution in each.cautions],
            unnamed_weights=[tensor for each in every for tensor in each.unnamed_weights],
            passed_over=[name for each in every for name in each.passed_over],
            doubtful=[record for each in every for record in each.doubtful],
            is_foreign=any(each.is_foreign for each in every),
            has_code=any(each.has_code for each in every),
            code=[found for each in every for found in each.code],
            has_faults=any(each.has_faults for each in every),
        )


class ReaderContext(Protocol):
    """All that a reader may ask for."""

    limits: Limits
    work: Allowance  # spent on whatever the file can make a parser repeat
    expansion: Allowance  # spent on each byte that is decompressed
    checks_crcs: bool
    member: str | None  # what the caller asked for, of several checkpoints
    is_thorough: bool  # files that add nothing to the tree are to be read too
    seeks_code: bool  # no tensor will be read, and `Contents.code` is wanted

    def apart(self) -> ReaderContext:
        """For a read whose damage may turn out not to count."""

    def damaged(self, error: Error) -> None:
        """Damage that leaves the rest readable. It is raised, unless the caller collects it."""

    def content(self, record: Record) -> bytes:
        """All of a small record, checked."""

    def unpickle(self, stream: Stream, dialect: Dialect) -> Any:
        """The next pickle of the stream."""

    def identify(self, head: bytes) -> Format | None:
        """The format whose magic these first bytes have."""

    def siblings(self) -> Folder | None:
        """The folder in which the file lies, if it lies in one."""

    def own_name(self) -> str:
        """The file's name among its `siblings`."""

    def sibling(self, name: str) -> Source | None:
        """The content of a file that this one names, or None if it is missing.

        No link is followed out of the folder, and an archive's checksum is checked.
        """

    def read(self, record: Record, *, lazily: bool = False) -> Contents:
        """A part of this checkpoint that is a checkpoint itself, in any format.

        `lazily`, an archive's checksum is not checked now, but follows the reads of the tensors.
        """

    def read_later(self) -> Callable[[Source], Contents]:
        """A function that does the same on demand, perhaps on another thread or machine."""

    def unwrap(self, inner: Source | Archive) -> Contents:
        """What a wrapper holds."""

    def spool(self, pieces: Iterable[bytes], name: str) -> Source:
        """A stream as a source, which is closed with the checkpoint."""

    def choose(self, members: Mapping[str, Callable[[], Contents]], file: str) -> Contents:
        """The one member, or the one that the caller named. None is picked in silence."""


def lose_unchecked(records: Iterable[Record], error: Error) -> None:
    """Damage lies somewhere among `records`: only those with checksums can be told from it."""
    for record in records:
        if not record.has_own_checksum and not record.error:
            record.lose(error)


def lose_misplaced(
    records: Sequence[Record], source: Source, end: int, opening: ReaderContext
) -> None:
    """Those that overlap, or are cut off. `end` is where the last of the data should stop."""
    lose_overlapping((record, record.nbytes) for record in records)
    if end > source.size:
        opening.damaged(source.truncated(end))
        for record in records:
            if record.nbytes and record.position + record.nbytes > source.size:
                record.lose(source.truncated(end))


def parent_of(name: str) -> str:
    """The subfolder in which a file of a folder lies, as a `Claim` spells it."""
    return name[: name.rfind("/") + 1]
