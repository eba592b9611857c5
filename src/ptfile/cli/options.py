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
        self._sections: dict[str, list[click.Parameter]] = {}
        section: list[click.Parameter] = []
        for parameter in list(self.params):
            if isinstance(parameter, _Heading):
                section = self._sections[str(parameter.help)] = []
                self.params.remove(parameter)
            else:
                section.append(parameter)

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for title, section in self._sections.items():
            with formatter.section(title):
                formatter.write_dl([row for p in section if (row := p.get_help_record(ctx))])


def sort(fields: tuple[str, ...]) -> Decorator:
    help = f"One of {', '.join(fields)}."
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


key = click.option("--key", metavar="PATH", help="Take one subtree, such as state_dict.")
filters = together(
    click.option("--include", metavar="GLOB", multiple=True, help="Take only these paths."),
    click.option("--exclude", metavar="GLOB", multiple=True, help="Leave out these paths."),
)
densify = click.option(
    "--densify", is_flag=True, help="Decode quantized weights, and make sparse tensors dense."
)
all_tensors = click.option(
    "--all", "all_tensors", is_flag=True, help="Also name the tensors that are not weights."
)
keys = together(
    key,
    click.option("--key-a", metavar="PATH", help="Take this subtree of A."),
    click.option("--key-b", metavar="PATH", help="Take this subtree of B."),
)
edits = together(
    click.option(
        "--set",
        metavar="PATH=VALUE",
        multiple=True,
        help="Change a value that is no tensor: JSON, or else text.",
    ),
    click.option(
        "--lora",
        metavar="ADAPTER",
        type=PATH,
        multiple=True,
        help="Fold in an adapter: a PEFT folder, or a single file. Repeatable.",
    ),
    click.option(
        "--strength",
        metavar="S1,S2",
        multiple=True,
        callback=_join,
        help="Multiply each adapter's change by its number.",
    ),
    click.option(
        "--drop-layers",
        metavar="PATH:8-11",
        multiple=True,
        help="Remove these layers, and renumber the rest.",
    ),
    _one_path("--map", "FILE", "JSON that says how each tensor is made."),
    click.option(
        "--strip-prefix", metavar="TEXT", multiple=True, help="Such as module. or _orig_mod."
    ),
    click.option(
        "--rename", metavar="REGEX=NEW", multiple=True, help="Repeatable and chained, with groups."
    ),
    click.option("--reindex", is_flag=True, help="Close the gaps in all layer numbers."),
    densify,
    click.option(
        "--transpose",
        metavar="GLOB[:AXES]",
        multiple=True,
        help="Reverse or permute axes; the first rule that matches wins.",
    ),
)
writing = together(
    _one_path("--like", "TEMPLATE", "Write this file or folder, with the new weights in it."),
    click.option("--dtype", metavar="NAME", help="Cast floating tensors, rounding as torch does."),
    click.option("--keep-dtype", metavar="GLOB", multiple=True, help="Spare these from --dtype."),
    click.option(
        "--tied",
        type=click.Choice(["copy", "drop"]),
        default="copy",
        help="Copy tied weights (the default), or drop them, in a format without sharing.",
    ),
    click.option(
        "--max-shard-size", metavar="SIZE", help="Write a folder of shards, such as 5GB each."
    ),
    click.option(
        "--objects",
        type=click.Choice(["plain", "keep"]),
        default="plain",
        help="Turn objects into plain data (the default), or write them back.",
    ),
    click.option("--metadata", metavar="KEY=VALUE", multiple=True, help="For safetensors."),
    click.option(
        "--config", metavar="KEY=VALUE", multiple=True, help="Edit a model folder's config.json."
    ),
    click.option(
        "--copy", metavar="GLOB", multiple=True, help="Also copy these files into a model folder."
    ),
    click.option(
        "--format",
        type=click.Choice(list(WRITABLE)),
        metavar="NAME",
        help=f"One of {', '.join(WRITABLE)}; by default zip, unless the suffix is .safetensors, .npz or .msgpack.",
    ),
    click.option(
        "--accept",
        type=click.Choice(list(KINDS)),
        metavar="KIND",
        multiple=True,
        help=f"Let a refused loss through: {', '.join(KINDS)}.",
    ),
    click.option("--dry-run", is_flag=True, help="Print the plan, and write nothing."),
    click.option("--force", is_flag=True, help="Replace an existing target."),
)
threads = click.option(
    "--threads", type=click.IntRange(1), metavar="N", help="Threads for each file."
)
storage = click.option(
    "--storage-option",
    "storage_options",
    metavar="NAME=VALUE",
    multiple=True,
    callback=_storage_options,
    help="An fsspec option for URLs, such as anon=true or s3.profile=ml.",
)
as_json = click.option("--json", "as_json", is_flag=True, help="Print strict JSON.")
common = together(
    click.option("--member", metavar="NAME", help="Pick one of several checkpoints in a file."),
    click.option(
        "--join",
        is_flag=True,
        help="Take each quoted glob as the parts or ranks of one checkpoint.",
    ),
    click.option(
        "--limit",
        "limits",
        metavar="NAME=N",
        multiple=True,
        callback=_limits,
        help="Change a safety limit, such as view_bytes=8GiB.",
    ),
    storage,
    as_json,
)
many = together(
    click.option("--recursive", "-r", is_flag=True, help="Search folders for checkpoints."),
    click.option(
        "--jobs", "-j", type=click.IntRange(1), default=1, metavar="N", help="Work in N processes."
    ),
    click.option("--scheduler", metavar="ADDRESS", help="Work on a Dask cluster."),
)
