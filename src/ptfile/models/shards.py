"""Tells when a source is only one shard or one rank of a model, and where the whole is."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Iterator
from contextlib import suppress

from ptfile.checkpoint import Checkpoint
from ptfile.errors import CorruptError, Error, UnknownNameError
from ptfile.formats import table
from ptfile.formats.contract import Contents
from ptfile.formats.loader_choice import choose_weights
from ptfile.formats.sharded import hub
from ptfile.formats.survey import is_named_as_rank, is_named_as_shard
from ptfile.losses import Loss
from ptfile.models.config import parsed
from ptfile.models.folders import CONFIG, INDEX_ENDING, folder_of, stem_of
from ptfile.sources.folders import Directory, Folder
from ptfile.sources.locations import child, display_name, is_url
from ptfile.tensors.base import Tensor
from ptfile.wording import either, option

_SHARD = re.compile(r"-([0-9]{1,9})-of-0*(?!1\b)[1-9][0-9]{0,8}(?=\.|$)")
# As Meta, Megatron, DeepSpeed, vLLM, TensorRT-LLM, GPT-NeoX and Grok number their ranks.
_RANK = re.compile(
    r"(?:consolidated\.|rank[_-]?|(?<![a-z])[mt]p_?|layer_[0-9]+-model_|-TP-)([0-9]{1,5})(?![0-9])"
)


def is_named_as_model(name: str) -> bool:
    """Whether loaders take a file of this name for all of a model's weights."""
    is_known = bool(stem_of(name)) or name in table.OWN_WEIGHTS
    return is_known and not (_SHARD.search(name) or _RANK.search(name))


def find_missing_shards(checkpoint: Checkpoint) -> Loss | None:
    """Describe what a checkpoint lacks, if it is one of the files of a larger model."""
    contents, format = checkpoint._contents, table.BY_NAME.get(checkpoint.format)
    if contents.is_fragment:
        problem = "it says that it is only one of a model's files"
        return Loss("incomplete", problem, "give the folder that holds them all")
    if checkpoint.format in ("huggingface", "tree") or (format and format.joins):
        return None
    model = folder_of(checkpoint)
    if model is None or not model.weights or model.weights in table.MODEL_FILES:
        return None
    folder, name = model
    if index := _find_index(checkpoint, folder, name):
        whole = (
            folder.name
            if choose_weights(folder) == index
            else display_name(child(folder.name, index))
        )
        advice = f"leave out {option('member')}" if folder.is_archive else f"give {whole}"
        return Loss("incomplete", f"it is one shard of the model that {index} lists", advice)
    if (shard := _SHARD.search(name)) and _is_shard(checkpoint, folder, shard):
        return Loss("incomplete", "it is one shard of a model", _advise_joining(folder, shard))
    for place, rank in _list_rank_numbers(checkpoint, folder, name):
        if _differs_from_other_rank(checkpoint, place, rank):
            advice = f"{_advise_joining(place, rank)}, with {option('concat')} for split tensors"
            if name.endswith("_optim_states.pt"):  # ZeRO's
                advice = f"give {folder.name}"
            return Loss("incomplete", "it is one rank of a distributed run", advice)
    return None


def find_missing_last_rank(checkpoint: Checkpoint) -> Loss | None:
    """Describe what a folder of DCP's Hugging Face writer lacks, as far as its config shows that.

    The ranks' files record neither their number nor the shape of a whole tensor.
    """
    if checkpoint.format != "huggingface" or checkpoint._key is not None:
        return None
    files = (os.path.basename(source.name) for source in checkpoint._opener.open_files.sources)
    model = folder_of(checkpoint) if any(map(is_named_as_rank, files)) else None
    if model and (record := model.folder.record(CONFIG)):
        from ptfile.models.consistency import find_misfits

        with suppress(CorruptError):  # a broken config shows nothing
            for misfit in find_misfits(parsed(record, checkpoint._opener), checkpoint, {}):
                if misfit.kind == "incomplete" or misfit.has_too_few:
                    advice = "see whether the last rank's file is missing"
                    return Loss("incomplete", misfit.problem, advice)
    return None


def list_names_in_other_shards(checkpoint: Checkpoint) -> list[str]:
    """List the tensors that the index beside a shard puts in other files. Other sources have none."""
    with suppress(Error, OSError):
        model = None if checkpoint.format == "huggingface" else folder_of(checkpoint)
        if model is None or not model.weights or is_named_as_model(model.weights):
            return []
        folder, name = model
        is_worth_asking = isinstance(folder, Directory) or _SHARD.search(name)
        index = is_worth_asking and _find_index(checkpoint, folder, name)
        if index and (record := folder.record(index)):
            files = hub.weight_map(record, checkpoint._opener.apart())
            return [tensor for tensor, file in files.items() if file != name]
    return []


def _find_index(checkpoint: Checkpoint, folder: Folder, name: str) -> str:
    """Find the index that lists this file and others. A remote folder is not listed for that."""
    if isinstance(folder, Directory) or folder.is_archive:
        indexes = [n for n in folder.top_files() if re.search(f"{INDEX_ENDING}$", n)]
    else:
        suffix = os.path.splitext(name)[1]
        indexes = [n + table.INDEX for n in table.MODEL_FILES if n.endswith(suffix)]
    for index in filter(folder.has, indexes):
        for claim in hub.claims(folder, [index], checkpoint._opener.apart()):
            if name in claim.fellows and len(claim.fellows) > 1:
                return index
    return ""


def _is_shard(checkpoint: Checkpoint, folder: Folder, shard: re.Match[str]) -> bool:
    """Whether a numbered file is a shard. Files such as fold-1-of-3.pt repeat their names."""
    if stem_of(shard.string):
        return True
    other = _read(checkpoint, folder, _renumber(shard, 2 if int(shard[1]) == 1 else 1))
    if other is None:
        return is_named_as_shard(shard.string)
    from ptfile.formats.sharded.ranks import repeat_whole_tensors

    return not repeat_whole_tensors([checkpoint._contents, other], checkpoint._opener)


def _list_rank_numbers(
    checkpoint: Checkpoint, folder: Folder, name: str
) -> Iterator[tuple[Folder, re.Match[str]]]:
    """Yield what may be a rank's number: in the file's name, or as with Megatron in its folder's."""
    yield from ((folder, rank) for rank in _RANK.finditer(name))
    if (path := checkpoint._path()) and checkpoint._is_one_file():
        parent = path.rpartition("/")[0] if is_url(path) else os.path.dirname(path)
        if "mp_rank_" in os.path.basename(parent) and (
            above := checkpoint._opener.open_files.folder_around(parent)
        ):
            yield from ((above[0], rank) for rank in _RANK.finditer(f"{above[1]}/{name}"))


def _differs_from_other_rank(checkpoint: Checkpoint, folder: Folder, rank: re.Match[str]) -> bool:
    """Whether a second rank lies beside it with other weights. A replica is the whole model.

    Ranks count from 0, unlike the rank of a LoRA. Replicas may differ in vectors, such as a norm's
    running mean.
    """
    other = _read(checkpoint, folder, _renumber(rank, 0 if int(rank[1]) else 1))
    if other is None:
        return rank[0].startswith(("consolidated", "mp_rank")) and int(rank[1]) > 0
    try:
        theirs = Checkpoint(other, checkpoint._opener, "", checkpoint._key, False)
    except UnknownNameError:  # only this rank saves what was asked for
        return False
    ours, others = _select_matrices(checkpoint), _select_matrices(theirs)
    if not others.keys() <= ours.keys():
        return True
    from ptfile.tensors.comparing import same_bytes

    return not all(same_bytes(ours[name], tensor) for name, tensor in others.items())


def _select_matrices(checkpoint: Checkpoint) -> dict[str, Tensor]:
    """Take the tensors of several axes, or where the weights are flat, all floating ones."""
    matrices = {name: tensor for name, tensor in checkpoint.items() if tensor.ndim > 1}
    return matrices or {n: tensor for n, tensor in checkpoint.items() if tensor.dtype.kind == "f"}


def _read(checkpoint: Checkpoint, folder: Folder, name: str) -> Contents | None:
    with suppress(Error):
        if folder.has(name) and (record := folder.record(name)):
            return checkpoint._opener.apart().read(record, lazily=True)
    return None


def _renumber(found: re.Match[str], number: int | str) -> str:
    counter = str(number).zfill(len(found[1])) if isinstance(number, int) else number
    return found.string[: found.start(1)] + counter + found.string[found.end(1) :]


def _advise_joining(folder: Folder, found: re.Match[str]) -> str:
    if folder.is_archive:
        return "unpack the archive, and join the files"
    glob = display_name(child(folder.name, _renumber(found, "*")))
    return either(
        python=f"give a list of all the files {glob}",
        command=f"give them all, as {shlex.quote(glob)} --join",
    )
