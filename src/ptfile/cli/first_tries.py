"""Turns what people type before they have read the help into a command, or says what to type."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Sequence
from typing import Any

from ptfile.cli.arguments import as_argument, free_names
from ptfile.dtypes import ALIASES, TORCH_DTYPES
from ptfile.errors import UsageError
from ptfile.sources.locations import display_name, is_url
from ptfile.text import quoted

_SYNONYMS = {"list": "ls", "compare": "diff"}
# These are only suggested, since each could also mean something else.
_RELATED = {
    **dict.fromkeys(("dir", "keys", "tensors"), "ls"),
    **dict.fromkeys(("inspect", "describe", "summary"), "info"),
    **dict.fromkeys(("cat", "view", "print", "dump", "tree", "open", "load", "read"), "show"),
    **dict.fromkeys(("check", "validate", "test"), "verify"),
    **dict.fromkeys(("export", "save", "cast", "extract", "shard", "fold", "cp"), "convert"),
    **dict.fromkeys(("average", "avg", "mean", "soup", "combine"), "merge"),
    **dict.fromkeys(("checksum", "digest", "sha256"), "hash"),
    "audit": "scan",
    "cmp": "diff",
    "version": "--version",
}
_SUFFIXES = {
    **{name: f".{name}" for name in ("safetensors", "npz", "msgpack", "pt", "pth", "bin", "ckpt")},
    **dict.fromkeys(("torch", "pytorch", "zip", "legacy", "tar"), ".pt"),
    "safetensor": ".safetensors",
    "numpy": ".npz",
    "flax": ".msgpack",
    "pickle": ".pkl",
}
_NEED_TEMPLATES = ("gguf", "onnx")
_LISTS_OF_NUMBERS = ("--weights", "--strength")
_NUMBERS = re.compile(r"[-+.,\d]*\d[-+.,\de]*|,")


def spell_command(*words: str) -> str:
    """Spell a command for the user to run, without what may be a secret."""
    end = next((i for i, word in enumerate(words) if word.startswith("--storage")), len(words))
    shown = shlex.join(map(display_name, words[:end]))
    return f"ptfile {shown}{' ...' if words[end:] else ''}"


def find_command(words: Sequence[str], commands: Sequence[str]) -> list[str]:
    """Rewrite a command line whose first word is no command."""
    first, *rest = words
    if first in _SYNONYMS:
        return [_SYNONYMS[first], *rest]
    if not (os.path.lexists(first) or re.search(r"[./\\]", first)):
        raise _explain_unknown(first, rest, commands)
    if not rest or rest[0].startswith("-"):
        return ["ls", *words]
    problem = f"the command goes before {quoted(display_name(first))}"
    if rest[0] in commands:
        meant = [rest[0], first, *rest[1:]]
    else:
        meant = ["diff" if os.path.lexists(rest[0]) else "convert", *words]
    raise UsageError(problem, advice=f"for example, run: {spell_command(*meant)}")


def _explain_unknown(word: str, rest: Sequence[str], commands: Sequence[str]) -> UsageError:
    from difflib import get_close_matches

    known = {name: name for name in (*commands, "help")} | _SYNONYMS | _RELATED
    if nearest := get_close_matches(word.lower()[:100], known, 1, cutoff=0.65):
        meant = known[nearest[0]]
        advice = f"if you meant {meant}, run: {spell_command(meant, *rest)}"
    else:
        advice = f"the commands are {', '.join(commands)}; for what each does, run: ptfile --help"
    return UsageError(f"no such command or file: {quoted(word)}", advice=advice)


def join_numbers(words: Sequence[str]) -> list[str]:
    """Take `--weights 0.3 0.7` as `--weights 0.3,0.7`. A number that names a file is that file."""
    joined: list[str] = []
    is_in_list = False
    for word in words:
        if is_in_list and _NUMBERS.fullmatch(word) and not os.path.lexists(word):
            joined[-1] = f"{joined[-1].rstrip(',')},{word.lstrip(',')}"
            continue
        flag, equals, _ = word.partition("=")
        is_value = bool(joined) and joined[-1] in _LISTS_OF_NUMBERS
        is_in_list = is_value or (bool(equals) and flag in _LISTS_OF_NUMBERS)
        joined.append(word)
    return joined


def check_source_and_target(files: Sequence[str], given: dict[str, Any]) -> None:
    """Refuse arguments of `convert` that are not one source and the name of one target."""
    source, *rest = files
    problem = "give a SOURCE and a TARGET, or any number of sources and --out-dir"
    is_folder = bool(given["max_shard_size"])
    word = rest[-1].lower().removeprefix(".") if rest else ""
    if not rest:
        suffix = _SUFFIXES.get(given["format"], "" if os.path.isdir(source) else ".safetensors")
        meant = [_name_target(source, "" if is_folder else suffix)]
    elif len(rest) > 2 or (len(rest) == 2 and rest[0] not in ("to", "as", "into")):
        raise UsageError(problem, advice="for the parts of one checkpoint, see --join")
    elif len(rest) == 1 and (given["format"] or is_folder):
        return
    elif word in _SUFFIXES:
        problem = f"{quoted(rest[-1])} is a format, and TARGET is the name of the file to write"
        meant = [_name_target(source, _SUFFIXES[word])]
    elif word in _NEED_TEMPLATES and not given["like"]:
        problem = f"{quoted(rest[-1])} is a format that is written into a copy of such a file"
        meant = [_name_target(source, f".{word}"), "--like", f"TEMPLATE.{word}"]
    elif word in ALIASES or word in TORCH_DTYPES:
        problem = f"{quoted(rest[-1])} is a dtype, and TARGET is the name of the file to write"
        suffix = "" if os.path.isdir(source) else ".safetensors"
        meant = [_name_target(source, suffix), "--dtype", word]
    elif len(rest) == 2:
        meant = rest[1:]
    else:
        return
    command = spell_command("convert", as_argument(source), *meant)
    raise UsageError(problem, advice=f"for example, run: {command}")


def _name_target(source: str, suffix: str) -> str:
    """Make up a free name in the current folder: a file's, or without a suffix a folder's."""
    stem, old_suffix = os.path.splitext(os.path.basename(display_name(source)))
    if not suffix or suffix == old_suffix or not re.fullmatch(r"\w[\w .=+-]*", stem):
        stem = "converted"
    return next(free_names(stem, suffix)) + ("" if suffix else "/")


def explain_missing_output(files: Sequence[str]) -> UsageError:
    """Say how `merge` takes its target, which may have been typed as the last source."""
    sources, last = list(map(as_argument, files)), files[-1]
    if len(files) > 2 and not (os.path.lexists(last) or is_url(last) or "*" in last):
        target = sources.pop()
    elif os.path.isdir(last):
        target = next(free_names("merged", "")) + "/"
    else:
        target = next(free_names("merged", ".safetensors"))
    command = spell_command("merge", *sources, "-o", target)
    return UsageError("merge needs a target in --output", advice=f"for example, run: {command}")
