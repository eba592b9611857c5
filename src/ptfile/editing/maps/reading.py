"""From a file or a dict to a `Document`. All that is wrong whatever the checkpoint is found here."""

from __future__ import annotations

import json
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from ptfile import collector
from ptfile.editing.maps.document import (
    CUTS,
    JOINS,
    VERSION,
    Document,
    MapEntry,
    Recipe,
    Seen,
    Step,
    list_newer_parts,
)
from ptfile.editing.maps.steps import (
    PLAIN_DTYPES,
    SYNONYMS,
    VERBS,
    is_integer,
    is_integers,
    is_number,
)
from ptfile.editing.maps.templates import REST, Template, template
from ptfile.errors import LimitError, UnsupportedError, UsageError
from ptfile.sources.locations import Location, StorageOptions, display_name
from ptfile.sources.places import first_bytes
from ptfile.text import byte_size, listing, quoted, shorten, suggestion
from ptfile.wording import option

_NAME_LISTS = ("drop", "missing", "guessed")
LARGEST_MAP = 32_000_000  # bytes; an exact entry for each of 50,000 tensors takes about 10 MB
LONGEST_CHAIN = 32  # steps and levels of "from" behind one output, as reading it recurses
OTHERS = ("keep", "drop", "error")


class _Object(dict[str, Any]):
    """A JSON object. A repeated key is reported later, when its entry is known."""

    def __init__(self, pairs: list[tuple[str, Any]]) -> None:
        super().__init__(pairs)
        counts = Counter(key for key, _ in pairs) if len(self) < len(pairs) else {}
        self.repeated = [key for key, count in counts.items() if count > 1]


def name_of(given: Location | Mapping[str, Any]) -> str:
    return "the map" if isinstance(given, Mapping) else display_name(given)


def read(given: Location | Mapping[str, Any], options: StorageOptions = None) -> Document:
    if not isinstance(given, Mapping | str | os.PathLike) and not hasattr(given, "read"):
        raise UsageError(
            f"{option('map')} takes a path, a URL or a dict, not {type(given).__name__}"
        )
    try:
        with collector.Paused():
            return _document(given if isinstance(given, Mapping) else _loaded(given, options))
    except (UsageError, UnsupportedError, LimitError) as error:
        raise error._at(file=name_of(given)) from None


def _loaded(location: Location, options: StorageOptions) -> object:
    data = first_bytes(location, options, LARGEST_MAP + 1, if_absent="there is no such map file")
    if len(data) > LARGEST_MAP:
        raise LimitError(f"it is too large for a map, which has {byte_size(LARGEST_MAP)} at most")
    try:
        return json.loads(data, object_pairs_hook=_Object)
    except json.JSONDecodeError as error:
        problem = f"line {error.lineno}, column {error.colno}: {error.msg}{_hint(error)}"
    except UnicodeDecodeError:
        problem = "it is not text in UTF-8 or UTF-16"
    except ValueError:
        problem = "a number is too long"
    except RecursionError:
        problem = "it is nested too deeply"
    raise UsageError(f"the map is not valid JSON: {problem}")


def _hint(error: json.JSONDecodeError) -> str:
    before, after = error.doc[: error.pos].rstrip(), error.doc[error.pos :]
    if after.startswith(("//", "/*", "#")):
        return '; JSON has no comments, but any object of a map may have a "comment"'
    if before.endswith(",") and after.startswith(("]", "}")):
        return "; remove the comma before this bracket"
    return f", at {quoted(after[:20].splitlines()[0])}" if after else ", at the end of the file"


def _document(data: object) -> Document:
    # First, as a later version may have keys that this one would call mistakes.
    version = data.get("version") if isinstance(data, Mapping) else None
    if type(version) is int and version > VERSION:
        raise UnsupportedError(
            f"the map is of version {_shown(version)}, and this ptfile reads up to version "
            f"{VERSION}; upgrade ptfile"
        )
    fields = _fields(data, "a map", ("version", "tensors"), ("others", *_NAME_LISTS, "example"))
    if type(version) is not int or version < 1:
        raise _wrong("version", f"1 or {VERSION}", version)
    others = fields.get("others", "keep")
    if others not in OTHERS:
        raise _wrong("others", '"keep", "drop" or "error"', others)
    entries = [_labelled_entry(item, at) for at, item in enumerate(_list(fields, "tensors"), 1)]
    drop, missing, guessed = (
        tuple(_name(n, key) for n in _list(fields, key)) for key in _NAME_LISTS
    )
    example = tuple(map(_seen, _list(fields, "example")))
    document = Document(tuple(entries), others, drop, missing, guessed, example)
    if version == 1 and (newer := list_newer_parts(document)):
        raise UsageError(f'version 1 has no "{newer[0]}"; write "version": {VERSION}')
    return document


def _seen(data: object) -> Seen:
    fields = _fields(data, 'a line of "example"', ("name",), ("shape", "value", "tied"))
    shape, value, tied = fields.get("shape"), fields.get("value"), fields.get("tied", "")
    if not (shape is None or is_integers(shape)):
        raise _wrong("shape", "a list of lengths", shape)
    if not (is_number(value) or value in (None, "inf", "-inf", "nan")):
        raise _wrong("value", "a number", value)
    if not isinstance(tied, str):
        raise _wrong("tied", "a name", tied)
    return Seen(
        _name(fields["name"], "name"),
        None if shape is None else tuple(shape),
        None if value is None else float(value),
        tied,
    )


def _labelled_entry(data: object, number: int) -> MapEntry:
    try:
        fields = _fields(data, "an entry", ("to", "from"), ("steps",))
        outputs = tuple(_name(name, "to") for name in _one_or_more(fields, "to"))
        entry = MapEntry(_recipe(fields, LONGEST_CHAIN), outputs)
        _check_placeholders(entry)
    except UsageError as error:
        names = data.get("to") if isinstance(data, Mapping) else None
        name = names[0] if isinstance(names, list | tuple) and names else names
        label = f"entry {number} ({quoted(name)})" if isinstance(name, str) else f"entry {number}"
        raise UsageError(f"{label}: {error}") from None
    return entry


def _recipe(fields: Mapping[str, Any], room: int) -> Recipe:
    steps = _list(fields, "steps")
    if len(steps) > room:
        raise UsageError(f'it has more than {LONGEST_CHAIN} steps and levels of "from" in a row')
    sources = [
        _recipe(_fields(source, "a source", ("from",), ("steps",)), room - len(steps) - 1)
        if isinstance(source, Mapping)
        else _name(source, "from")
        for source in _one_or_more(fields, "from")
    ]
    return Recipe(tuple(sources), tuple(map(_step, steps)))


def _step(data: object) -> Step:
    for key in data if isinstance(data, Mapping) else ():
        if meant := SYNONYMS.get(key):
            advice = f'use "{meant}", which takes {VERBS[meant].description}'
            raise UsageError(f"a step has no key {quoted(key)}; {advice}")
    fields = _fields(data, "a step", (), (*VERBS, "axis"))
    verbs = [key for key in fields if key in VERBS]
    if len(verbs) != 1:
        raise UsageError(
            f"a step is just one of {', '.join(VERBS)}; this has {listing(verbs) or 'none'}"
        )
    verb, value, axis = verbs[0], fields[verbs[0]], fields.get("axis", 0)
    if not VERBS[verb].fits(value):
        nearest = suggestion(value, PLAIN_DTYPES) if verb == "cast" and type(value) is str else ""
        raise UsageError(f"{_wrong(verb, VERBS[verb].description, value)}{nearest}")
    if "axis" in fields and not VERBS[verb].has_axis:
        raise UsageError(f'"{verb}" has no "axis"; it takes {VERBS[verb].description}')
    if not is_integer(axis):
        raise _wrong("axis", "a whole number", axis)
    return Step(verb, tuple(value) if isinstance(value, list) else value, axis)


def _check_placeholders(entry: MapEntry) -> None:
    sources = [set(name.places) for name in entry.recipe.names()]
    known, made = set().union(*sources), set(entry.outputs[0].places)
    if any(set(name.places) != made for name in entry.outputs):
        raise UsageError('the names in "to" must all have the same placeholders')
    if REST in known ^ made:
        raise UsageError('{*} must be in both "from" and "to"')
    _check_gathering(entry.recipe, made)
    if not any(places >= made & known for places in sources):
        raise UsageError(f'one name in "from" must have all of {_braced(made & known)}')
    is_cut = any(step.verb in CUTS for step in entry.recipe.steps)
    if (counters := made - known) and not (is_cut and len(counters) == len(entry.outputs) == 1):
        raise UsageError(
            f'"from" lacks {_braced(counters)}; "to" may have a placeholder of its own only if it '
            "is one name, and to number the parts of a split or an unstack"
        )


def _check_gathering(recipe: Recipe, made: set[str]) -> None:
    is_joined = len(recipe.sources) == 1 and any(
        step.verb in (*JOINS, "sum") for step in recipe.steps
    )
    for source in recipe.sources:
        if isinstance(source, Recipe):
            _check_gathering(source, made)
        elif (gathered := set(source.places) - made) and not is_joined:
            raise UsageError(
                f'"to" lacks {_braced(gathered)}, so {quoted(str(source))} stands for many tensors; '
                'it must be alone in its "from", with a stack, a concat or a sum among the steps'
            )


def _fields(
    data: object, what: str, required: Sequence[str], optional: Sequence[str]
) -> Mapping[str, Any]:
    if not isinstance(data, Mapping):
        raise UsageError(f"{what} must be a JSON object, not {_shown(data)}")
    if isinstance(data, _Object) and data.repeated:
        raise UsageError(f"the key {quoted(data.repeated[0])} is given twice")
    known = (*required, *optional, "comment")
    for key in data:
        if key not in known:
            raise UsageError(f"{what} has no key {quoted(str(key))}{suggestion(str(key), known)}")
    for key in required:
        if key not in data:
            raise UsageError(f'{what} needs "{key}"' + (f": {VERSION}" if key == "version" else ""))
    return data


def _list(fields: Mapping[str, Any], key: str) -> Sequence[object]:
    value = fields.get(key, ())
    if not isinstance(value, list | tuple):
        raise _wrong(key, "a list", value)
    return value


def _one_or_more(fields: Mapping[str, Any], key: str) -> Sequence[object]:
    items = fields[key] if isinstance(fields[key], list | tuple) else [fields[key]]
    if not items:
        raise UsageError(f'"{key}" is an empty list')
    return items


def _name(value: object, key: str) -> Template:
    if not isinstance(value, str):
        raise _wrong(key, "names", value)
    return template(value)


def _wrong(key: str, expected: str, value: object) -> UsageError:
    return UsageError(f'"{key}" takes {expected}, not {_shown(value)}')


def _shown(value: object) -> str:
    try:
        return shorten(json.dumps(value, ensure_ascii=False), 60)
    except (TypeError, ValueError, RecursionError):
        return f"a {type(value).__name__}"


def _braced(names: set[str]) -> str:
    return shorten(", ".join(f"{{{name}}}" for name in sorted(names)))
