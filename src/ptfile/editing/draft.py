"""`Draft`: a tree whose tensors are being edited, and what is known of each of them.

An edit changes an entry's values, and the tree is brought up to date once, by `finishing`. So values
stay unrounded until then, and the draft keeps each tensor's name, source and role by itself.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import chain
from typing import TYPE_CHECKING, Any

from ptfile.checkpoint import Checkpoint, label
from ptfile.dtypes import DType
from ptfile.editing.options import Matches
from ptfile.editing.roles import WEIGHT, Role, find_roles, find_source_roles
from ptfile.editing.rounding import Rounding
from ptfile.errors import UsageError
from ptfile.limits import Limits
from ptfile.losses import Accepted
from ptfile.models.config import quantization_method, read_config
from ptfile.reports import Change
from ptfile.tensors.adapters import as_tensor
from ptfile.tensors.base import Tensor
from ptfile.tensors.source_info import SourceInfo
from ptfile.text import listing, quoted
from ptfile.trees.graph import Graph
from ptfile.trees.names import Names
from ptfile.trees.patterns import Filters, Patterns, matches_nothing
from ptfile.trees.surprises import placeholders
from ptfile.wording import option
from ptfile.writing import fit

if TYPE_CHECKING:
    from ptfile.models.source import ModelSource
    from ptfile.opening.damage import Damage
    from ptfile.sources.records import Record
    from ptfile.writing.target import WriteOptions


@dataclass
class EditContext:
    """Where a draft comes from, and where it goes."""

    file: str  # for messages
    limits: Limits
    objects: str  # "plain", "keep" or "error" as in `save`; "load" keeps them, and returns the tree
    held: ExitStack  # closes what an edit opens, once the output is made
    accepted: Accepted
    target: WriteOptions | None = None
    source: Checkpoint | None = None  # the call's own copy; a tree that is saved has none
    opened: Checkpoint | None = None  # the checkpoint that was opened on the files
    origin: SourceInfo | None = None  # whose metadata is carried over
    part: str = ""  # its subfolder, in a model of several parts
    model: ModelSource | None = None  # of which the source is the whole, or a part
    is_callers_tree: bool = False  # which may hold arrays, and must not be edited
    matches: Matches = field(default_factory=Matches)
    target_config: Mapping[str, Any] = field(default_factory=dict)  # where the source brings none

    @property
    def quantizer(self) -> str | None:
        """The config's `quant_method`, unless the source has been decoded."""
        is_decoded = self.source is not None and self.source._decoding
        return None if is_decoded else quantization_method(self.config)

    @property
    def has_parts(self) -> bool:
        return bool(self.model and self.model.parts)

    @cached_property
    def config(self) -> Mapping[str, Any]:
        """The config.json beside the source. Over a network it costs a request."""
        return {} if self.opened is None else read_config(self.opened)

    def localize(self, glob: str) -> str:
        """Take the name of this part off the front of a glob, such as `vae/*`."""
        if not self.part:
            return glob
        return "*" if glob.rstrip("/") == self.part else glob.removeprefix(f"{self.part}/")

    def note_matches(self, globs: Iterable[str], used: Patterns, names: Iterable[str]) -> None:
        """Note which of an option's globs have matched. `used` holds them as `localize` gave them."""
        for glob in globs:
            error = partial(self._explain_miss, used.keyword, glob, names)
            self.matches.note(used.keyword, glob, self.localize(glob) not in used.unused, error)

    def _explain_miss(self, keyword: str, glob: str, names: Iterable[str]) -> UsageError:
        part, slash, _ = glob.partition("/")
        parts = self.model and self.model.parts
        if not (parts and slash) or part in parts.weights:
            return matches_nothing(keyword, glob, names, self.file)
        known = listing([name for name in parts.weights if name], 20)
        return UsageError(
            f"{option(keyword)} {quoted(glob)} matches nothing, as no part with weights is named "
            f"{quoted(part)}",
            advice=f"the parts are {known}",
            file=parts.folder.name,
        )


@dataclass(slots=True, eq=False)
class Entry:
    """A tensor of a draft."""

    source_name: str
    leaf: Tensor  # what stands for it in the tree, until the draft is finished
    tensor: Tensor  # its values, which arithmetic may have left in a wider type
    dtype: DType  # the type that it is to be written in
    role: Role = WEIGHT


class Draft:
    """A tree that the pipeline edits. The tree is the draft's own from the stage `objects` on."""

    def __init__(self, tree: Any, context: EditContext, *, is_edited: bool) -> None:
        self.context, self.is_edited, self._tree = context, is_edited, tree
        self.changes: list[Change] = []
        self.excluded: list[str] = []  # the source's tensors that were taken out
        self.filters = Filters(None, None)  # which also judge a tensor that an edit would add
        self.transposed: list[str] = []
        self.is_mapped = False
        self.reworked: set[str] = set()  # the `source_name` of what a map does more to than cast
        self.unreplaced = 0  # how many tensors of a template no entry stands for
        self.unmade: list[str] = []  # the names that a map says it cannot make
        self.config_changes: dict[str, Any] = {}  # the keys that must change with the tensors
        self.unknown_keys: dict[str, str] = {}  # what to report, if the config lacks one of these
        self.is_dequantized = False
        self.trained_files: dict[str, Record] = {}  # an adapter's, which replace the source's
        self.unneeded: set[str] = set()  # the source's tensors that the edited model does not have
        self.cast_dtype: DType | None = None
        self.rounding = Rounding(context.accepted)
        self.damage: Damage | None = None
        self.lost: list[str] = []  # the tensors that are wanted, and damaged
        self.final_checks: list[Callable[[], None]] = []  # for an edit that later ones may undo
        self.metadata, self.tie_notes = _split_metadata(context)
        self._names: Names | None = None
        source = context.source
        # These are found now, since an edit may take out what gives them away.
        self.placeholders = [] if source is None else placeholders(source._contents.tree, source)
        if source is not None and source.tree is tree and not source._all_tensors:
            self._names = source._name_tensors()

    @property
    def tree(self) -> Any:
        return self._tree

    @tree.setter
    def tree(self, tree: Any) -> None:
        """Once the entries are made, `restructure` is the way to change the tree."""
        self._tree, self._names = tree, None

    @property
    def names(self) -> Names:
        """The names, paths and survey of the tree as it is now."""
        if self._names is None:
            self._names = Names(self._tree, self.context.limits)
        return self._names

    def copy_state_dict(self) -> None:
        """Replace a tree that is one dict of tensors with a copy, which has the same names."""
        self._names = self.names.copy_with_root()
        self._tree = self._names.root

    @cached_property
    def entries(self) -> dict[str, Entry]:
        """The named tensors, in the order of the tree."""
        leaves = self.names.tensors
        if self.context.is_callers_tree and not self.is_edited:  # it has not been copied
            leaves = {name: as_tensor(leaf)._copy() for name, leaf in leaves.items()}
        label(leaves)
        entries = {name: Entry(name, leaf, leaf, leaf.dtype) for name, leaf in leaves.items()}
        if self.is_edited:
            roles = find_source_roles(self.context.source, self.names, self.context.quantizer)
            for name, role in roles.items():
                if name in entries:
                    entries[name].role = role
        return entries

    @cached_property
    def unnamed(self) -> list[Entry]:
        """The tree's other tensors, such as a kept module's attributes, or a nested tensor whole."""
        if self.names.is_bare:
            return []
        named = {id(entry.leaf) for entry in self.entries.values()}
        graph = Graph(self._tree, self.context.limits)
        leaves = [leaf for number, leaf in graph.tensors.items() if number not in named]
        roles = find_roles(self.names, self.context.quantizer) if leaves else {}
        return [Entry("", leaf, leaf, leaf.dtype, roles.get(id(leaf), WEIGHT)) for leaf in leaves]

    def all_entries(self) -> Iterator[tuple[str, Entry]]:
        """Yield the entries with their names, and then those whose name is empty."""
        return chain(self.entries.items(), [("", entry) for entry in self.unnamed])

    def tensors(self) -> dict[str, Tensor]:
        return {name: entry.tensor for name, entry in self.entries.items()}

    def report(self, kind: str, name: str, detail: str, reason: str = "") -> None:
        self.changes.append(Change(kind, name, detail, reason))

    def replace(self, name: str, tensor: Tensor, dtype: DType | None = None) -> None:
        """Give an entry other values. It is still written in its own dtype, unless one is given."""
        entry = self.entries[name]
        entry.tensor, entry.dtype = tensor, dtype or entry.dtype

    def add(self, name: str, tensor: Tensor, dtype: DType, like: Entry | None = None) -> None:
        """Append an entry to a draft that has been flattened. It takes the role of `like`."""
        leaf = fit.take_role(tensor._copy(), like.leaf if like else None)
        source_name, role = (like.source_name, like.role) if like else (name, WEIGHT)
        self.entries[name], self._tree[name] = Entry(source_name, leaf, leaf, dtype, role), leaf
        self._names = None

    def remove(self, names: Iterable[str]) -> None:
        """Take entries out of a draft that has been flattened."""
        for name in list(names):
            del self.entries[name], self._tree[name]
        self._names = None

    def flatten(self, cause: str = "") -> None:
        """Make the tree one dict of tensors. `cause` is the edit that needs that, if one does."""
        context, names = self.context, self.names
        is_flat = type(self._tree) is dict and id(self._tree) in names.survey.state_dicts
        lost = fit.list_lost_values(names, tell_empty=not context.is_callers_tree)
        if cause and context.objects == "keep":
            problem = f"gives one flat dict, and cannot go with {option('objects', 'keep')}"
            raise UsageError(f"{cause} {problem}")
        if (
            cause
            and context.objects == "load"
            and (lost or any(p[1:] for p in names.paths.values()))
        ):
            raise UsageError(f"{cause} needs one flat dict", advice=f"take it with {option('key')}")
        self.changes += lost
        if not (is_flat and context.objects == "plain"):  # then the dict is the draft's own already
            self.tree = dict(names.tensors)

    def restructure(
        self, edit: Callable[[Any], Any], new_name: Callable[[str], str | None] = lambda name: name
    ) -> None:
        """Let `edit` remove and rename parts of the tree, and follow each entry to its new name.

        `new_name` says what becomes of a name, as far as the edit knows. That tells apart two names
        of one object, and moves the notes of ties.
        """
        if not self.is_edited:  # then every name is the source's
            self.tree = edit(self._tree)
            return
        old = self.entries
        self.tree = edit(self._tree)
        leaves = self.names.tensors
        old_names = _pair_names(old, leaves, new_name)
        self.entries = {
            name: old[old_names[name]] if name in old_names else Entry(name, leaf, leaf, leaf.dtype)
            for name, leaf in leaves.items()
        }
        new_names = {old_name: name for name, old_name in old_names.items()}
        self.excluded += [entry.source_name for name, entry in old.items() if name not in new_names]
        self.tie_notes = {
            moved: new_names.get(stored, "")
            for alias, stored in self.tie_notes.items()
            if (moved := new_name(alias))
        }


def _pair_names(
    old: Mapping[str, Entry], leaves: Mapping[str, Tensor], new_name: Callable[[str], str | None]
) -> dict[str, str]:
    """Find the old name of each leaf: by the name that was expected, or else by being that leaf."""
    old_names: dict[str, str] = {}
    waiting: dict[int, deque[str]] = {}
    remaining = set(map(id, leaves.values()))
    for name, entry in old.items():
        if id(entry.leaf) not in remaining or (expected := new_name(name)) is None:
            continue
        if leaves.get(expected) is entry.leaf:
            old_names[expected] = name
        else:
            waiting.setdefault(id(entry.leaf), deque()).append(name)
    for name, leaf in leaves.items():
        if name not in old_names and (candidates := waiting.get(id(leaf))):
            old_names[name] = candidates.popleft()
    return old_names


def _split_metadata(context: EditContext) -> tuple[dict[str, str], dict[str, str]]:
    """Part the source's metadata from its notes of ties, which give a dropped name's stored one."""
    if context.origin is None:
        return {}, {}
    metadata, aliases = context.origin.metadata, context.origin.aliases
    key = None if context.source is None else context.source._key
    prefix = f"{key}." if isinstance(key, str) and key else ""
    notes = {
        alias.removeprefix(prefix): stored.removeprefix(prefix) if stored.startswith(prefix) else ""
        for alias, stored in metadata.items()
        if alias in aliases and alias.startswith(prefix)
    }
    return {name: text for name, text in metadata.items() if name not in aliases}, notes
