"""Pins what is public. A release may add to interface.json, and may never change or remove."""

import dataclasses
import inspect
import json
import typing
from pathlib import Path

import numpy as np
from support import put, run, written

import ptfile
from ptfile.cli.group import COMMANDS, cli
from ptfile.operations.batch import Failure


def parameters(function):
    found = inspect.signature(function).parameters.values()
    return [("*" * (p.kind is p.KEYWORD_ONLY)) + str(p.replace(annotation=p.empty)) for p in found]


def fields(kind):
    """The keys of a report's JSON, with those of the records in it."""
    if not dataclasses.is_dataclass(kind):
        return [key for inner in typing.get_args(kind) for key in fields(inner)]
    hints = {name: hint for name, hint in typing.get_type_hints(kind).items() if name[0] != "_"}
    return [
        key
        for name, hint in hints.items()
        for key in (name, *(f"{name}.{k}" for k in fields(hint)))
    ]


def interface():
    found = {"__all__": sorted(ptfile.__all__)}
    for name in ptfile.__all__:
        value = getattr(ptfile, name)
        if inspect.isfunction(value):
            found[name] = parameters(value)
            if keys := fields(typing.get_type_hints(value)["return"]):
                found[f"{name} report"] = keys
        elif issubclass(value, BaseException):
            found[name] = [base.__name__ for base in value.__bases__]
        else:
            found[name] = sorted(member for member in vars(value) if member[0] != "_")
    for name in COMMANDS:
        found[f"ptfile {name}"] = [
            flag for p in cli.get_command(None, name).params for flag in p.opts if flag[0] == "-"
        ]
    found["ls row"] = list(json.loads(run("ls", put("m.pt", written(np.ones(1))), "--json")[0])[0])
    found["failure report"] = fields(Failure)
    return found


def test_the_public_interface_is_the_pinned_one():
    assert interface() == json.loads(Path(__file__).with_name("interface.json").read_text())
