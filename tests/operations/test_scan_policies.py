"""`scan` as a gate: policies, allow-lists, places, and the pre-commit hooks."""

import argparse
import datetime
import json
import os
import pickle
import re
import shlex
from collections import OrderedDict
from pathlib import Path, PurePosixPath

import numpy as np
import pytest

import ptfile
from ptfile.formats import table
from tests.support import FIXTURES, ROOT, Reduces, members, put, quiet, run, written, zipped

HARMFUL = Reduces(os.mkdir, ("made",))
MKDIR = f"{os.mkdir.__module__}.mkdir"
PAYLOAD = pickle.dumps(HARMFUL, 2)
GOOD = members(written())
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 9\n"


def holding(value):
    data = value if isinstance(value, bytes) else pickle.dumps(value, 2)
    return zipped(GOOD | {"archive/data.pkl": data})


def scripted(data=b"\x80\2c__torch__\nNet\n)\x81}b."):
    code = b"class Net(Module):\n  __parameters__ = []\n  __buffers__ = []\n"
    records = {"data.pkl": data, "constants.pkl": b"\x80\2).", "code/__torch__.py": code}
    return zipped({f"m/{name}": data for name, data in (records | {"version": b"3"}).items()})


FOREIGN = holding({"args": argparse.Namespace(lr=1)})
FILES = {  # and whether it passes dangerous, foreign and weights-only
    "clean": (written(), [True, True, True]),
    "protocol 4": (holding(pickle.dumps({"a": 1}, 4)), [True, True, False]),
    "foreign": (FOREIGN, [True, False, False]),
    "foreign, where torch does not look": (
        zipped(GOOD | {"archive/x.pkl": pickle.dumps(argparse.Namespace(), 2)}),
        [True, False, False],
    ),
    "dangerous": (holding(HARMFUL), [False] * 3),
    "dangerous, where torch does not look": (holding({"b": PAYLOAD}), [False] * 3),
    "code": (scripted(), [False] * 3),
    "cut": (written(format="legacy")[:200], [False] * 3),
    "an LFS pointer": (POINTER, [False] * 3),
}


@pytest.mark.parametrize("kind", FILES)
def test_ok_and_the_status_follow_the_policy_and_nothing_else_does(kind):
    data, verdicts = FILES[kind]
    usual = ptfile.scan(put("m.pt", data))
    assert usual.ok is verdicts[1]
    for policy, passes in zip(("dangerous", "foreign", "weights-only"), verdicts, strict=True):
        said = run("scan", "m.pt", "--json", "--fail-on", policy, status=int(not passes))[0]
        assert json.loads(said) == usual.to_dict() | {"ok": passes}
        assert pickle.loads(pickle.dumps(ptfile.scan(data, fail_on=policy))).ok is passes


def test_an_unknown_policy_is_refused():
    with pytest.raises(ptfile.UsageError, match="weights-only"):
        ptfile.scan(FOREIGN, fail_on="never")


def test_allowing_does_not_change_what_torch_accepts():
    assert not ptfile.scan(FOREIGN, allow="argparse.*", fail_on="weights-only").ok
    assert not ptfile.scan(scripted(), allow_code=True, fail_on="weights-only").ok


def test_allow_code_accepts_code_and_its_own_classes_but_no_other_global():
    report = ptfile.scan(scripted(), allow_code=True)
    assert (report.ok, report.has_code, report.accepted) == (True, True, ("__torch__.Net",))
    assert "TorchScript" in run("scan", put("m.pt", scripted()), "--allow-code")[0]
    assert not ptfile.scan(scripted(), allow="*").ok
    assert not ptfile.scan(scripted(PAYLOAD), allow_code=True, fail_on="dangerous").ok
    assert not ptfile.scan(FOREIGN, allow_code=True).ok
    assert not ptfile.scan(holding(b"\x80\2c__torch__\nNet\n."), allow_code=True).ok


LIST = "# caf\xe9\n\n  argparse.*\t# settings\nnumpy.dtype\n"


@pytest.mark.parametrize(
    "data",
    [
        *(LIST.encode(name) for name in ("utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252")),
        *(LIST.replace("\n", end).encode() for end in ("\r\n", "\r", "\r\r\n", "\xa0\n")),
        "numpy.*\n".encode("utf-8-sig") + "argparse.Namespace".encode("utf-8-sig"),
    ],
)
def test_an_allow_list_reads_the_same_however_it_was_saved(data):
    report = ptfile.scan(FOREIGN, allow_file=Path(put("allow.txt", data)))
    assert (report.ok, report.accepted) == (True, ("argparse.Namespace",))


@pytest.mark.parametrize(
    "line", ["a.b c.d", "a.b, c.d", "'a.*'", "- a.b", "!a.b", "numpy", "a.", "a.b\u200b", "a:b"]
)
def test_a_mistake_in_an_allow_list_names_its_line_before_any_file_is_read(line):
    put("allow.txt", f"# one\r\nnumpy.*\r\n{line}\r\n".encode())
    out, error = run("scan", put("a.pt", FOREIGN), "b.pt", "--allow-file", "allow.txt", status=2)
    assert (out, error.count("\n")) == ("", 1)
    assert "allow.txt: line 3: " in error


def test_an_allow_list_must_exist_and_be_short():
    for file, words in (("none.txt", "not exist"), (put("l", b"#" * 2**20), "most"), (1, "paths")):
        with pytest.raises(ptfile.UsageError, match=words):
            ptfile.scan(FOREIGN, allow_file=file)


def test_allow_lists_add_up_and_take_a_dangerous_name_only_in_full():
    put("m.pt", holding([HARMFUL, argparse.Namespace(), np.dtype("f4")]))
    flags = ["--allow", "numpy.*", "--allow-file", put("a", b"argparse.*"), "--allow-file", "b"]
    for text, status in (("*", 1), (f"# {MKDIR}", 1), ("", 1), (MKDIR, 0)):
        put("b", text.encode())
        run("scan", "m.pt", *flags, status=status)


def test_quiet_prints_nothing_for_a_file_that_passes():
    put("d/a.pt", written()), put("d/b.pt", FOREIGN), put("d/notes.txt", b"hello")
    assert run("scan", "-r", "d", "--quiet", "--fail-on", "dangerous") == ("", "")
    out, error = run("scan", "-r", "d", "--quiet", status=1)
    assert "b.pt: needs a look" in out and "a.pt" not in out and "1 ok" in error
    assert "argparse.Namespace\n      at args\n" in out
    assert json.loads(run("scan", "-r", "d", "-q", "--json", status=1)[0])["places"] == [
        {"name": "argparse.Namespace", "kind": "tree", "path": "args", "detail": "at args"}
    ]


def where(data, name=MKDIR):
    return [(p.kind, p.path) for p in ptfile.scan(data).places if p.name == name]


@pytest.mark.parametrize("protocol", [0, 2, 5])
def test_a_global_is_placed_even_if_its_value_keeps_no_trace_of_it(protocol):
    tree = {
        "run": {"args": argparse.Namespace(out=PurePosixPath("a"), day=datetime.date(2020, 1, 1))},
        "best": [0, np.float32(1)],
        "rng": np.arange(3),
        "kind": argparse.ArgumentParser,
        "boxed": np.array([None, ...], object),
    }
    data = holding(pickle.dumps(tree, protocol))
    report, found = ptfile.scan(data), {}
    for place in report.places:
        assert place.kind == "tree"
        ptfile.show(data, place.path)
        found.setdefault(place.name.rpartition(".")[2], []).append(place.path)
    assert {place.name for place in report.places} == set(report.foreign)
    assert found["Namespace"] == ["run.args"]
    assert (found["PurePosixPath"], found["date"]) == (["run.args.out"], ["run.args.day"])
    assert (found["scalar"], found["dtype"]) == (["best.1"], ["rng", "boxed", "best.1"])
    assert found["Ellipsis"] == ["boxed.1"]
    assert found["ArgumentParser"] == ["kind"]


def module(**modules):
    hook = Reduces(os.mkdir, ("made",))
    return argparse.Namespace(_parameters={}, _modules=OrderedDict(modules), hook=hook)


PLACES = {
    "the top": (holding(HARMFUL), [("tree", "")], "top of the tree"),
    "an argument": (holding({"f": Reduces(print, (os.mkdir,))}), [("tree", "f.0")], "at f.0"),
    "a key": (holding({"d": {os.mkdir: 1}}), [("tree", "d.key_0")], "at d.key_0"),
    "a module": (holding(module(fc=module())), [("tree", "hook"), ("tree", "fc.hook")], "at hook"),
    "dropped": (holding(PAYLOAD[:-1] + b"0N."), [("discarded", None)], "called, and"),
    "left on the stack": (holding(PAYLOAD[:-1] + b"N."), [("discarded", None)], "called, and"),
    "only named": (holding(PAYLOAD.split(b"q")[0] + b"0N."), [("discarded", None)], "named, and"),
    "kept, and dropped too": (
        holding(PAYLOAD[:-1] + b"0" + pickle.dumps([HARMFUL], 2)),
        [("tree", "0"), ("discarded", None)],
        "thrown away",
    ),
    "bytes in bytes": (
        holding({"b": holding({"p": pickle.dumps({"x": HARMFUL}, 2)})}),
        [("nested", "b.p.x")],
        "at b.p.x, in a pickle nested in the bytes at b.p",
    ),
    "a side record": (
        zipped(GOOD | {"archive/extra.pkl": pickle.dumps({"x": HARMFUL}, 2)}),
        [("record", None)],
        "at x, in the side record 'archive/extra.pkl'",
    ),
    "a member": (
        zipped({"a.pt": written(), "b.pt": holding([HARMFUL])}),
        [("tree", "b.pt.0")],
        "at b.pt.0",
    ),
    "a header": (
        written(format="legacy").replace(b"\x80\2M\xe9\3.", PAYLOAD),
        [("outside", None)],
        "not part of the tree",
    ),
    "after the end": (
        pickle.dumps(1, 2) + b"I1\n0" + pickle.dumps(HARMFUL, 0),
        [("outside", None)],
        "after the end",
    ),
    "before a cut": (holding(PAYLOAD[:-1]), [("unknown", None)], "could not be read to its end"),
}


@pytest.mark.parametrize("place", PLACES)
def test_the_place_of_a_harmful_name_is_told(place):
    data, expected, words = PLACES[place]
    assert where(data) == expected
    assert words in run("scan", put("m.pt", data), status=1)[0]


def test_a_nested_path_is_a_key_for_show():
    data = holding({"b": holding({"args": argparse.Namespace(lr=1)})})
    assert where(data, "argparse.Namespace") == [("nested", "b.args")]
    assert ptfile.show(data, "b.args").value == {"lr": 1}


def test_places_are_few_and_short_whatever_the_tree():
    many = [argparse.Namespace() for _ in range(1000)]
    many.append(many)
    assert where(holding(many), "argparse.Namespace") == [("tree", n) for n in "012"]
    assert where(holding(PAYLOAD[:-1] + b"\x85" * 20_000 + b".")) == [("tree", ".." + ".0" * 32)]
    assert where(holding(PAYLOAD[:-1] + b"2\x86" * 30 + b".")) == [("tree", ".".join("0" * 30))]


def test_running_out_of_budget_for_places_changes_no_verdict(monkeypatch):
    monkeypatch.setattr("ptfile.budget.FREE_BYTES", 0)
    shared = dict.fromkeys(map(str, range(500)))
    objects = [Reduces(argparse.Namespace, (), shared) for _ in range(500)]
    report = ptfile.scan(holding([objects, [[PurePosixPath("a")]]]), fail_on="dangerous")
    assert report.ok
    assert [place.kind for place in report.places] == ["tree", "tree", "tree", "unknown"]


def test_no_sound_sample_is_said_to_throw_a_global_away():
    for file in [*FIXTURES.glob("torch-*/*.pt"), *FIXTURES.glob("deepspeed/zero?")]:
        with quiet():
            report = ptfile.scan(file)
        assert {p.name for p in report.places} == {*report.foreign, *report.dangerous}
        assert {p.kind for p in report.places} <= {"tree", "outside"}, file


def test_a_name_in_a_path_stays_text():
    out = run("scan", put("m.pt", holding({"a\x1b[2J\nb": HARMFUL})), status=1)[0]
    assert "at a\\x1b[2J\\nb\n" in out


def test_the_hooks_take_checkpoints_and_fail_on_bad_ones():
    import yaml

    hooks = yaml.safe_load((ROOT / ".pre-commit-hooks.yaml").read_text(encoding="utf-8"))
    assert [hook["id"] for hook in hooks] == ["ptfile-scan", "ptfile-verify"]
    taken = [f"a/m{suffix}" for suffix in table.SUFFIXES if ".bin" not in suffix]
    taken += ["M.PT", "x.pkl.gz", "a/training_args.bin", "pytorch_model-00001-of-00002.bin"]
    left = ["a.py", "m.pt.md", "firmware.bin", "a.pt/notes.txt", "model.safetensors.index.json"]
    put("--help.pt", POINTER)
    for hook in hooks:
        assert [name for name in taken + left if re.search(hook["files"], name)] == taken
        program, *words = shlex.split(hook["entry"]) + hook["args"]
        assert (program, hook["language"]) == ("ptfile", "python")
        run(*words, put("good.pt", written()))
        assert "git lfs pull" in run(*words, "good.pt", "--help.pt", status=1)[0]
