"""The options that mean the same in every command that has them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import click

from ptfile.errors import UsageError
from ptfile.formats.table import WRITABLE
from ptfile.limits import Limits
from ptfile.losses import KINDS
from ptfile.sources.locations import StorageOptions
from ptfile.text import quoted

Decorator = Callable[[Callable[..., Any]], Any]
PATH = click.Path(readable=False)  # for completion alone: it may be a URL or a glob


def together(*decorators: Decorator) -> Decorator:
    def apply(function: Callable[..., Any]) -> Any:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return apply


class _Heading(click.Option):
    """No option, but the start of a section of them."""


def heading(title: str) -> Decorator:
    return click.option("--heading", cls=_Heading, help=title, hidden=True)


class Grouped(click.Command):
    """Its help lists the options under their headings."""

    def __init__(self, *args: Any, **keywords: Any) -> None:
        super().__init__(*args, **keywords)
        self.sections: dict[str, list[click.Parameter]] = {}
        section: list[click.Parameter] = []
        for parameter in list(self.params):
            if isinstance(parameter, _Heading):
                section = self.sections[str(parameter.help)] = []
                self.params.remove(parameter)
            else:
                section.append(parameter)

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if any(word.startswith(("--weights", "--strength")) for word in args):
            from ptfile.cli.first_tries import join_numbers

            args = join_numbers(args)
        return super().parse_args(ctx, args)

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for title, section in self.sections.items():
            with formatter.section(title):
                formatter.write_dl([row for p in section if (row := p.get_help_record(ctx))])


def sort(fields: tuple[str, ...]) -> Decorator:
    help = f"Sort the tensors by one of {', '.join(fields)}."
    return click.option("--sort", type=click.Choice(fields), metavar="FIELD", help=help)


def assignments(texts: tuple[str, ...], option: str) -> dict[str, str]:
    for text in texts:
        if "=" not in text:  # not echoed: it may be a secret
            raise UsageError(f"{option} takes NAME=VALUE")
    return dict(text.split("=", 1) for text in texts)


def _limits(
    context: click.Context, parameter: click.Parameter, texts: tuple[str, ...]
) -> Limits | None:
    values = {}
    for name, value in assignments(texts, "--limit").items():
        if name.replace("-", "_") not in Limits._fields:
            raise UsageError(f"no limit {quoted(name)}; there are {', '.join(Limits._fields)}")
        from ptfile.writing.target import parse_size

        values[name.replace("-", "_")] = parse_size(value, "limits")
    return Limits(**values) if values else None


def _storage_options(
    context: click.Context, parameter: click.Parameter, texts: tuple[str, ...]
) -> StorageOptions:
    if not texts:
        return None
    from ptfile.cli.storage import storage_options

    return storage_options(assignments(texts, "--storage-option"))


def _once(context: click.Context, parameter: click.Parameter, paths: tuple[str, ...]) -> str | None:
    """Refuse a repeated flag, of which click would keep the last and say nothing."""
    if paths[1:]:
        raise UsageError(
            f"{parameter.opts[0]} is given more than once, and a conversion takes one; convert "
            "with the first, and then convert that result with the next"
        )
    return paths[0] if paths else None


def _join(context: click.Context, parameter: click.Parameter, texts: tuple[str, ...]) -> str | None:
    """Take a repeated flag as one list with commas."""
    return ",".join(texts) if texts else None


def _one_path(flag: str, metavar: str, help: str) -> Decorator:
    return click.option(flag, metavar=metavar, type=PATH, multiple=True, callback=_once, help=help)


key = click.option(
    "--key", metavar="PATH", help="Take only what lies under this dotted path, such as state_dict."
)
filters = together(
    click.option(
        "--include",
        metavar="GLOB",
        multiple=True,
        help="Take only the names that match, such as '*.weight'. Repeatable.",
    ),
    click.option(
        "--exclude",
        metavar="GLOB",
        multiple=True,
        help="Leave out the names that match, such as 'optimizer'. Repeatable.",
    ),
)
densify = click.option(
    "--densify", is_flag=True, help="Decode quantized weights, and make sparse tensors dense."
)
all_tensors = click.option(
    "--all",
    "all_tensors",
    is_flag=True,
    help="Also take the tensors that are not weights, and so have no name by default, such as an attribute of a tensor.",
)
keys = together(
    key,
    click.option("--key-a", metavar="PATH", help="Like --key, for A alone."),
    click.option("--key-b", metavar="PATH", help="Like --key, for B alone."),
)
edits = together(
    click.option(
        "--set",
        metavar="PATH=VALUE",
        multiple=True,
        help="Change a value that is not a tensor, such as epoch=0. VALUE is JSON, or else text. Repeatable.",
    ),
    densify,
    click.option(
        "--lora",
        metavar="ADAPTER",
        type=PATH,
        multiple=True,
        help="Fold a LoRA adapter into the weights: a PEFT folder, or a single file. Repeatable.",
    ),
    click.option(
        "--strength",
        metavar="S1,S2",
        multiple=True,
        callback=_join,
        help="Scale each adapter's change by a number. The default is 1.",
    ),
    click.option(
        "--drop-layers",
        metavar="PATH:8-11",
        multiple=True,
        help="Remove layers, such as model.layers:8-11, and renumber the rest. Repeatable.",
    ),
    _one_path(
        "--map",
        "FILE",
        "Make the output's tensors as this map says. `ptfile match --write` writes one.",
    ),
    click.option(
        "--strip-prefix",
        metavar="TEXT",
        multiple=True,
        help="Take this off the front of names, such as 'module.'. Repeatable.",
    ),
    click.option(
        "--rename",
        metavar="REGEX=NEW",
        multiple=True,
        help="Replace a regular expression in names; \\1 in NEW is its first group. Repeatable, and applied in order.",
    ),
    click.option(
        "--reindex", is_flag=True, help="Renumber layers so that their numbers have no gaps."
    ),
    click.option(
        "--transpose",
        metavar="GLOB[:AXES]",
        multiple=True,
        help="Reverse the axes of the tensors that match, or order them as in 'conv*:2,3,1,0'. Repeatable; the first match wins.",
    ),
)
writing = together(
    _one_path(
        "--like",
        "TEMPLATE",
        "Write a copy of this file or folder, such as a GGUF or ONNX file, with the new weights in it.",
    ),
    click.option(
        "--dtype",
        metavar="NAME",
        help="Cast floating tensors to a type such as float16, bfloat16 or float32, rounding as torch does.",
    ),
    click.option(
        "--keep-dtype",
        metavar="GLOB",
        multiple=True,
        help="Do not cast the tensors that match. Repeatable.",
    ),
    click.option(
        "--tied",
        type=click.Choice(["copy", "drop"]),
        default="copy",
        help="Where the format cannot share a tensor between names, write a copy for each (the default), or drop all names but one.",
    ),
    click.option(
        "--max-shard-size",
        metavar="SIZE",
        help="Write a model folder, with at most this size of tensors in a file, such as 5GB.",
    ),
    click.option(
        "--objects",
        type=click.Choice(["plain", "keep"]),
        default="plain",
        help="Turn pickled Python objects into plain data (the default), or keep them as they are.",
    ),
    click.option(
        "--metadata",
        metavar="KEY=VALUE",
        multiple=True,
        help="Add an entry to a safetensors header. Repeatable.",
    ),
    click.option(
        "--config",
        metavar="KEY=VALUE",
        multiple=True,
        help="Set a key in the model folder's config.json. Repeatable.",
    ),
    click.option(
        "--copy",
        metavar="GLOB",
        multiple=True,
        help="Also copy the source folder's files that match. Its config and tokenizer are always copied. Repeatable.",
    ),
    click.option(
        "--format",
        type=click.Choice(list(WRITABLE)),
        metavar="NAME",
        help=f"Write one of {', '.join(WRITABLE)}. The default is safetensors in a folder, the suffix's format for .safetensors, .npz and .msgpack, and otherwise zip, which torch.save writes.",
    ),
    click.option(
        "--accept",
        type=click.Choice(list(KINDS)),
        metavar="KIND",
        multiple=True,
        help=f"Write in spite of a refusal that names this kind of loss: {', '.join(KINDS)}. Repeatable.",
    ),
    click.option("--dry-run", is_flag=True, help="Print what would be written, and write nothing."),
    click.option("--force", is_flag=True, help="Replace an existing target."),
)
threads = click.option(
    "--threads", type=click.IntRange(1), metavar="N", help="Use N threads for each file."
)
storage = click.option(
    "--storage-option",
    "storage_options",
    metavar="NAME=VALUE",
    multiple=True,
    callback=_storage_options,
    help="Pass an option to the store behind a URL (through fsspec), such as anon=true. Repeatable.",
)
as_json = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
common = together(
    click.option(
        "--member",
        metavar="NAME",
        help="Pick one of several checkpoints in an archive or a folder.",
    ),
    click.option(
        "--join",
        is_flag=True,
        help="Read all the files that a quoted glob matches as one checkpoint: the pieces of a split file, or the ranks of a run.",
    ),
    click.option(
        "--limit",
        "limits",
        metavar="NAME=N",
        multiple=True,
        callback=_limits,
        help="Change a limit on what a file may ask for, such as view_bytes=8GiB. Repeatable.",
    ),
    storage,
    as_json,
)
many = together(
    click.option("--recursive", "-r", is_flag=True, help="Search folders for checkpoints."),
    click.option(
        "--jobs",
        "-j",
        type=click.IntRange(1),
        default=1,
        metavar="N",
        help="Work on N files at once.",
    ),
    click.option(
        "--scheduler", metavar="ADDRESS", help="Work on the Dask cluster that has this scheduler."
    ),
)
