"""Which of a folder's checkpoints there are to choose from, and which weights a choice leaves."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Sequence

from ptfile.errors import CorruptError, Error
from ptfile.formats import members, sniffing, table
from ptfile.formats.contract import ReaderContext, parent_of
from ptfile.formats.members import Member
from ptfile.sources.folders import Folder
from ptfile.sources.records import Record

MOST_LOOKS = 5000  # with more files than this, their names must do
SHARD = r"(.*-)[0-9]{1,9}(-of-[0-9]{1,9}(?:\.[^/]*)?)"
_RANK_SHARD = r"((?:.*/)?shard-)[0-9]+-model-[0-9]+(-of-[0-9]+\.safetensors)"
_MODEL_STEMS = ("shard-*-model", *(name.partition(".")[0] for name in table.MODEL_FILES))


class FolderSurvey:
    """What a folder or an archive holds."""

    def __init__(
        self, folder: Folder, opening: ReaderContext, known: Sequence[Member] = ()
    ) -> None:
        self._folder, self._opening = folder, opening
        self.claimed, self.names = members.sort_out(folder, opening, known)
        self._roots = {m.path: m.format for m in self.claimed if m.format and not m.is_foreign}
        self._foreign_roots = {m.path: m for m in self.claimed if m.format and m.is_foreign}
        self.others: list[Record] = []  # the files that `choices` found to be no checkpoints
        self.doubtful: list[str] = []  # those of them that have a foreign suffix

    def _is_guest(self, path: str) -> bool:
        """Whether it lies in another checkpoint's subfolder, and so does not compete with it."""
        is_below = any(root != path and root in self._roots for root in members.parents_of(path))
        return is_below or members.is_owned(path, self._foreign_roots)

    def _is_side_record(self, path: str) -> bool:
        """torch's archives list the records that they do not read, and are judged as one file."""
        hosts = (self._roots.get(root) for root in members.parents_of(path) if root != path)
        return self._folder.is_archive and any(h and h.module.startswith("torch.") for h in hosts)

    def choices(self, *, named: bool, thorough: bool) -> dict[str, Member]:
        """All that a name may mean, all that is to be checked, or else the likely ones."""

        def counts(path: str) -> bool:
            return named or not (self._is_side_record if thorough else self._is_guest)(path)

        every = [member for member in self.claimed if counts(member.path)]
        claimed = [member for member in every if not member.is_foreign]
        loose = members.sort_loose(self._folder, list(filter(counts, self.names)), self._opening)
        singles, self.others, self.doubtful = loose.likely, loose.others, loose.doubtful
        if thorough or named or not (claimed or singles):
            singles = singles + loose.possible
        if any(name.endswith(".distcp") for name in singles) and not claimed:
            raise describe_lost_metadata(self._folder)
        sets = _shard_sets(singles)
        if not named:
            sets = [each for each in sets if not self._are_separate(each) and self._is_usable(each)]
            sets = [each for each in sets if len(each.fellows) > 1]
            singles = self._distinct(singles, [*claimed, *sets])
        found = [*claimed, *sets, *map(Member, singles)]
        if named or thorough or not found:
            found += [m for m in every if m.is_foreign]
            found += [Member(name, is_foreign=True) for name in loose.foreign]
            if named or not found:  # reading one will say what is wrong with it
                found += map(Member, loose.doubtful)
        if named:
            found += [
                Member(name) for m in every if m.is_foreign and m.format for name in m.fellows
            ]
        return {member.name: member for member in found}

    def gaps(self, names: Iterable[str]) -> dict[str, CorruptError]:
        """For the first file of each set of shards among `names`, the shard that it lacks."""
        return {
            next(iter(shards.fellows)): gap
            for shards in _shard_sets(names)
            if (gap := _gap(shards)) and not (self._are_left(shards) or self._are_separate(shards))
        }

    def _is_usable(self, shards: Member) -> bool:
        if gap := _gap(shards):
            if self._are_left(shards):
                return False
            self._opening.damaged(gap)
        return True

    def _are_left(self, shards: Member) -> bool:
        """Beside an index, an incomplete set is what an older save left, and no damage."""
        return any(m.fellows and parent_of(m.path) == parent_of(shards.path) for m in self.claimed)

    def _are_separate(self, shards: Member) -> bool:
        """Files such as fold-1-of-3.pt are numbered as shards are, but repeat their names."""
        from ptfile.formats.sharded import ranks

        if len(shards.fellows) < 2:
            return not any(map(is_named_as_shard, shards.fellows))
        trial = self._opening.apart()
        records = filter(None, map(self._folder.record, shards.fellows))
        try:
            return ranks.repeat_whole_tensors(map(trial.read, records), trial)
        except Error:
            return False  # reading them will say so

    def _distinct(self, names: Iterable[str], taken: Iterable[Member]) -> list[str]:
        """Without the files of `taken`, and with one name for what a tar's links share."""
        seen = {self._place(name) for member in taken for name in (member.path, *member.fellows)}
        first: dict[object, str] = {}
        for name in names:
            if (place := self._place(name)) not in seen:
                first.setdefault(place, name)
        return list(first.values())

    def _place(self, name: str) -> object:
        return self._folder.identify(name) if self._folder.is_archive else name

    def passed_over(self, chosen: Member) -> list[str]:
        """The weights that are no part of `chosen`."""
        others = [member for member in self.claimed if member.path != chosen.path]
        names = self._distinct(chosen.without_own(self.names), [chosen, *others])
        # mlx-lm writes an index also for one file.
        others = [member for member in others if set(member.fellows) != {chosen.path}]
        folder = None if len(names) > MOST_LOOKS else self._folder
        names = [name for name in names if sniffing.find_weights(folder, name) != "none"]
        return [*(name for member in others for name in _weights_of(member)), *names]


def describe_lost_metadata(folder: Folder) -> CorruptError:
    """Make the error for a folder of `.distcp` files that no index lists."""
    problem = "this distributed checkpoint lacks its index, the hidden file .metadata"
    return CorruptError(problem, file=folder.name)


def is_named_as_rank(name: str) -> bool:
    """Whether a file is named as DCP's Hugging Face writer names each rank's."""
    return bool(re.fullmatch(_RANK_SHARD, name))


def is_named_as_shard(name: str) -> bool:
    """Whether a numbered file that lies alone is a shard, and not whole as fold-1-of-3.pt is.

    Libraries write five digits, and people name a shard after the model's file, or call it one.
    """
    if not (found := re.fullmatch(SHARD, name.rpartition("/")[2])):
        return False
    stem, digits = found[1][:-1].partition(".")[0], found.start(2) - found.end(1)
    return digits >= 5 or stem in _MODEL_STEMS or stem.endswith(("shard", "part"))


def _weights_of(member: Member) -> Collection[str]:
    """Another framework's subfolder may be the very one that holds torch's weights."""
    return member.fellows if member.is_foreign and member.format else [member.name]


def passed_over_by_name(names: Collection[str], chosen: Member) -> list[str]:
    """List the weights that are no part of `chosen`, where a look into each file costs too much."""
    own = {chosen.path, *chosen.fellows}
    found = []
    for name in chosen.without_own(name for name in names if name not in own):
        if name.endswith(("/.metadata", "/data.pkl")):
            found.append(name.rpartition("/")[0])
        elif sniffing.find_weights(None, name) != "none":
            found.append(name)
    return found


def _gap(shards: Member) -> CorruptError | None:
    from ptfile.formats.sharded.numbering import numbering

    if shards.path.count("*") > 1 or not (counters := numbering(list(shards.fellows))):
        return None  # a rank with nothing to save writes no file
    try:
        counters.check_complete()
    except CorruptError as error:
        return error
    return None


def _shard_sets(names: Iterable[str]) -> list[Member]:
    groups: dict[str, list[str]] = {}
    for name in names:
        if found := re.fullmatch(_RANK_SHARD, name):
            groups.setdefault(f"{found[1]}*-model-*{found[2]}", []).append(name)
        elif found := re.fullmatch(SHARD, name):
            groups.setdefault(f"{found[1]}*{found[2]}", []).append(name)
    return [Member(glob, None, shards, is_shard_set=True) for glob, shards in groups.items()]


def sharded_model(choices: Iterable[Member]) -> Member | None:
    """The one variant index or set of shards that is named as a folder's model is."""
    found = [
        member
        for member in choices
        if member.fellows and "/" not in member.path and member.path.startswith(_MODEL_STEMS)
    ]
    return found[0] if len(found) == 1 else None
