"""Whether a config still says how many layers there are. Only names tie it to the tensors."""

from __future__ import annotations

import json
import re
import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

from ptfile.errors import warn
from ptfile.text import counted, quoted, shorten
from ptfile.wording import either, option

LAYER_NUMBER = re.compile(r"(?<![^.])[0-9]{1,18}(?![^.])")
DEEPEST_CONFIG = 8
_COUNT = re.compile(
    r"(n|num)_?(hidden_|transformer_|single_|(en|de)c(oder)?_)?(layer|block)s?"
    r"|((en|de)c(oder)?|vision|text|audio)_(layers|depth|num_(hidden_)?layers)|depth|layers"
)
_PER_LAYER = re.compile(r"layer|attention_window|block_types")
_TOWERS = {
    "encoder": "encoder", "enc": "encoder", "decoder": "decoder", "dec": "decoder",
    "vision": "vision", "visual": "vision", "image": "vision",
    "text": "text", "language": "text", "llm": "text",
    "audio": "audio", "speech": "audio", "qformer": "qformer", "single": "single",
}  # fmt: skip


class Stack(NamedTuple):
    """A numbered list of layers, before and after a conversion."""

    path: str
    tensors: int
    before: int
    after: int
    kept: Sequence[int] | None  # the old positions of those that stay, if they are known
    has_gaps: bool = False


def padded_width(numbers: Iterable[str]) -> int:
    """Return the width to which a list's layer numbers are padded with zeros."""
    return max((len(number) for number in numbers if number[0] == "0"), default=1)


def numbered_lists(names: Iterable[str]) -> dict[str, dict[int, list[str]]]:
    """The outermost lists by path, each with the names under each of its numbers."""
    lists: dict[str, dict[int, list[str]]] = {}
    for name in names:
        if found := LAYER_NUMBER.search(name):
            layers = lists.setdefault(name[: found.start()].removesuffix("."), {})
            layers.setdefault(int(found[0]), []).append(name)
    return lists


def warn_of_layer_counts(
    before: Sequence[str],
    after: Sequence[str],
    config: Mapping[str, Any],
    file: str,
    source_names: Mapping[str, str] = MappingProxyType({}),
) -> None:
    """`config` has the user's edits last. `source_names` tell which of the layers stayed."""
    if config and len(before) != len(after):
        stacks = list(_stacks(before, after, source_names))
        warn_of_misfits(stacks, dict(_flat(config, "", 0)), "config", file)


def warn_of_misfits(
    stacks: Sequence[Stack], values: Mapping[str, Any], keyword: str, file: str
) -> None:
    """`values` are by dotted path, and `keyword` is the option that changes them."""
    if all(stack.before == stack.after for stack in stacks):
        return
    counts, lists = {}, dict[str, dict[str, Any]]()
    for path, value in values.items():
        section, _, key = path.rpartition(".")
        if type(value) is int and _COUNT.fullmatch(key):
            counts[path] = value
        elif isinstance(value, list | tuple) and _PER_LAYER.search(key):
            lists.setdefault(section, {})[path] = value
    named = {tower for path in counts for tower in _towers(path)}
    mends: dict[Stack, dict[str, object]] = {}
    for path, count in counts.items():
        stack = _counted_by(path, count, stacks, named)
        if stack is None or stack.before == stack.after:
            continue
        if count != stack.after:
            mends.setdefault(stack, {})[path] = stack.after
        for name, entries in lists.get(path.rpartition(".")[0], {}).items():
            if len(entries) == stack.before:
                mends.setdefault(stack, {})[name] = _shortened(entries, stack)
    for stack, mend in mends.items():
        warn(f"{file}: {_misfit(stack, mend, keyword)}")


def _flat(config: Mapping[str, Any], prefix: str, depth: int) -> Iterator[tuple[str, Any]]:
    for key, value in config.items():
        if isinstance(value, Mapping) and depth < DEEPEST_CONFIG:
            yield from _flat(value, f"{prefix}{shorten(str(key))}.", depth + 1)
        else:
            yield f"{prefix}{key}", value


def _stacks(
    before: Sequence[str], after: Sequence[str], source_names: Mapping[str, str]
) -> Iterator[Stack]:
    old, new = numbered_lists(before), numbered_lists(after)
    gone, come = [p for p in old if p not in new], [p for p in new if p not in old]
    # A rename keeps the order of the lists, but says nothing if some of them were left out.
    origins = dict(zip(come, gone, strict=True)) if len(gone) == len(come) else {}
    yield from _emptied({path: old[path] for path in gone}, before, after, source_names)
    for path, layers in new.items():
        firsts = [layers[number][0] for number in sorted(layers)]
        sources = numbered_lists(source_names[name] for name in firsts if name in source_names)
        origin = next(iter(sources)) if len(sources) == 1 else origins.get(path, path)
        if origin not in old:
            continue
        positions = {number: index for index, number in enumerate(sorted(old[origin]))}
        kept = tuple(positions[n] for n in sources.get(origin, ()) if n in positions)
        yield Stack(
            origin,
            tensors=sum(map(len, old[origin].values())),
            before=len(positions),
            after=len(layers),
            kept=kept if len(kept) == len(layers) else None,
            has_gaps=max(layers) >= len(layers) and max(positions) < len(positions),
        )


def _emptied(
    gone: Mapping[str, Mapping[int, list[str]]],
    before: Sequence[str],
    after: Sequence[str],
    source_names: Mapping[str, str],
) -> Iterator[Stack]:
    """The lists of which nothing is left, though the model or tower around them is whole."""
    stay = {source_names.get(name, name) for name in after}
    if not gone or not stay <= {*before}:  # or renamed, and it is not known from what
        return
    is_whole: dict[str, bool] = {}
    for name in before:
        for holder in () if LAYER_NUMBER.search(name) else _holders(name):
            is_whole[holder] = is_whole.get(holder, True) and name in stay
    for path, layers in gone.items():
        names = [name for layer in layers.values() for name in layer]
        around = (is_whole[holder] for holder in _holders(path) if holder in is_whole)
        if stay.isdisjoint(names) and next(around, False):
            yield Stack(path, len(names), len(layers), 0, ())


def _holders(path: str) -> list[str]:
    """Its outer modules, from the inside out."""
    steps = path.split(".", DEEPEST_CONFIG)
    return [".".join(steps[:depth]) for depth in reversed(range(len(steps)))]


def _towers(path: str) -> set[str]:
    return {_TOWERS[word] for word in re.split("[._]", path) if word in _TOWERS}


def _counted_by(path: str, count: int, stacks: Sequence[Stack], named: set[str]) -> Stack | None:
    """The list that a key is about. `named` are the towers that have keys of their own."""
    own = _towers(path)
    candidates = [stack for stack in stacks if own and own <= _towers(stack.path)]
    others = named - own
    candidates = candidates or [stack for stack in stacks if not others & _towers(stack.path)]
    if not own:  # beside a count for each half, a general one repeats the encoder's
        candidates = candidates or [stack for stack in stacks if _towers(stack.path) == {"encoder"}]
    fitting = [stack for stack in candidates if count in (stack.before, stack.after)]
    if not fitting and re.search(r"(^|text_config\.)(num_hidden_layers|n_layers?)$", path):
        fitting = candidates  # these can mean nothing else, so they were mended wrongly
    return max(fitting, key=lambda stack: stack.tensors, default=None)


def _shortened(entries: Sequence[object], stack: Stack) -> list[object] | None:
    """None if it is not known which entries go, or they cannot be typed as JSON."""
    if not all(isinstance(entry, str | int | float | None) for entry in entries):
        return None
    if stack.kept is not None:
        return [entries[index] for index in stack.kept]
    return [entries[0]] * stack.after if len(set(entries)) == 1 else None


def _misfit(stack: Stack, mend: Mapping[str, object], keyword: str) -> str:
    known = {path: value for path, value in mend.items() if value is not None}
    flags = (shlex.quote(f"{path}={json.dumps(value)}") for path, value in known.items())
    typed = either(
        python=f"{keyword}={known!r}", command=" ".join(f"{option(keyword)} {f}" for f in flags)
    )
    advice = [typed] if known else []
    advice += [
        f"{option(keyword)} with the entries of {quoted(path)} for the layers that stay"
        for path in mend
        if path not in known
    ]
    if stack.has_gaps:
        advice.append(f"{option('reindex', True)} for the gaps in its numbers")
    whose = "config.json" if keyword == "config" else "the checkpoint's own config"
    return (
        f"{quoted(stack.path or '(root)')} now has {counted(stack.after, 'layer')} of "
        f"{stack.before:,}, so {whose} no longer fits; add {', and '.join(advice)}"
    )
