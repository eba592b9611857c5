"""`convert --map`: the format of docs/maps.md, what it makes, and what it says of mistakes."""

import io
import json
import re
from pathlib import Path

import numpy as np
import pytest

import ptfile
from ptfile.editing.maps import document, reading, steps
from ptfile.editing.maps.templates import literal
from tests.support import ROOT, files_here, run
from tests.webserver import WebServer

FROZEN = ROOT / "tests" / "fixtures" / "maps" / "version-1.json"
RANDOM = np.random.default_rng(0)


def arrays(*names, shape=(4, 6)):
    return {name: RANDOM.standard_normal(shape, "f4") for name in names}


def entry(to, sources, *steps):
    return {"to": to, "from": sources, "steps": list(steps)}


def a_map(*entries, **settings):
    return {"version": 1, "tensors": list(entries), **settings}


def mapped(tree, map, **options):
    ptfile.save(tree, "in.pt")
    report = ptfile.convert("in.pt", "out.safetensors", map=map, force=True, **options)
    return ptfile.load("out.safetensors"), report


def assert_same(found, expected):
    assert sorted(found) == sorted(expected)
    for name, array in expected.items():
        np.testing.assert_array_equal(found[name], array, strict=True, err_msg=name)


def test_the_frozen_map_gives_what_it_always_gave():
    layers, experts = (2, 10), range(11)
    model = arrays(
        "norm", "table", "{q}", *(f"h.{n}.{x}" for n in layers for x in ("q", "k", "ab"))
    )
    model |= arrays(
        *(f"h.{n}.e.{e}.{x}" for n in layers for e in experts[::-1] for x in ("gate", "up"))
    )
    tree = {"model": model, "optimizer": arrays("m"), "epoch": 3}
    with pytest.raises(ptfile.UnsupportedError, match=r"lacks 'pooler.weight'.*incomplete"):
        mapped(tree, FROZEN)
    found, report = mapped(tree, FROZEN, accept="incomplete")
    table = model["table"]
    expected = {
        "norm": model["norm"],
        "h2/qk": np.hstack([model["h.2.q"].T, model["h.2.k"].T]),
        "h10/qk": model["h.10.k"],
        "h.10.q": model["h.10.q"],
        "corner": table.T[1:5:2, -1].astype("f2"),
        "{rotary}": model["{q}"].reshape(2, 2, 6).swapaxes(0, 1).reshape(4, 6),
        "half.0": table[:2],
        "half.1": table[2:],
        **{f"row.{i}": table[i] for i in range(4)},
    }
    for n in layers:
        expected[f"h{n}/a"], expected[f"h{n}/b"] = np.split(model[f"h.{n}.ab"], [1], 1)
        expected[f"h{n}/experts"] = np.stack(
            [np.vstack([model[f"h.{n}.e.{e}.{x}"] for x in ("gate", "up")]) for e in experts]
        )
    assert_same(found, expected)
    assert report.ok
    assert report.excluded == ("optimizer.m",)
    assert {("cast", "corner"), ("value", "epoch")} <= {(c.kind, c.name) for c in report.changes}


def test_the_frozen_map_of_version_2_gives_what_it_always_gave():
    frozen = FROZEN.with_name("version-2.json")
    model = arrays("h.0.w", "h.1.w", "part.0", "part.1", "embed.weight", "fc.weight", "v", "pooler")
    model |= arrays("fc.bias", "bn.weight", "bn.bias", "bn.mean", shape=6)
    model |= arrays("g", shape=(4, 1)) | {"bn.var": np.arange(6, dtype="f4")}
    model |= {"alpha": np.array(4, "f4"), "lm_head.weight": model["embed.weight"].copy()}
    factor = model["bn.weight"] / np.sqrt(model["bn.var"] + 0.25)
    expected = {
        "moved": model["embed.weight"] / 8 + 1,
        "raised": np.exp(model["bn.mean"]),
        "total": model["part.0"] + model["part.1"],
        "fc.weight": model["fc.weight"] * factor,
        "fc.bias": (model["fc.bias"] - model["bn.mean"]) * factor + model["bn.bias"],
        "normed": model["g"] * model["v"] / np.linalg.norm(model["v"], axis=1, keepdims=True),
    }
    for n in (0, 1):
        expected[f"flipped.{n}"] = model[f"h.{n}.w"][:, ::-1]
        expected[f"padded.{n}"] = np.pad(model[f"h.{n}.w"], [(0, 0), (1, 2)])
        expected[f"reordered.{n}"] = model[f"h.{n}.w"][:, [4, 5, 0, 1, 2, 3]]
    found, _ = mapped(model, frozen)
    assert sorted(found) == sorted(expected)
    for name, array in expected.items():  # test_map_arithmetic.py pins the last bits
        np.testing.assert_allclose(found[name], array, rtol=1e-5, atol=1e-6, err_msg=name)
    departures = {
        "'alpha' is 8": {"alpha": np.array(8, "f4")},
        "'lm_head.weight' differs": arrays("lm_head.weight"),
        "'h.0.w' is": arrays("h.0.w", "h.1.w", shape=(4, 12)),
    }
    for problem, change in departures.items():
        with pytest.raises(ptfile.UnsupportedError, match=problem):
            mapped(model | change, frozen)


def test_the_frozen_maps_have_every_step():
    entries = [e for path in FROZEN.parent.glob("version-*") for e in reading.read(path).entries]
    assert {verb for each in entries for verb in each.recipe.verbs()} == set(steps.VERBS)


def test_a_document_is_written_with_an_entry_a_line_and_reads_back():
    parsed = reading.read(FROZEN)
    odd = document.MapEntry(document.Recipe((literal("{n}\ud800\n"),)), (literal("}é{"),))
    parsed = parsed._replace(entries=(*parsed.entries, odd))
    text = document.as_text(parsed)
    assert reading.read(io.BytesIO(text.encode("ascii"))) == parsed
    assert sum(line.startswith('    {"to"') for line in text.splitlines()) == len(parsed.entries)
    assert reading.read(json.loads(document.as_text(document.Document(())))).entries == ()


def test_fused_attention_gives_the_outputs_of_the_unfused_and_splits_back():
    import torch
    from torch import nn

    torch.manual_seed(0)
    parts = ("q", "k", "v", "out_proj")
    unfused = nn.ModuleList(nn.ModuleDict({p: nn.Linear(8, 8) for p in parts}) for _ in range(3))
    fused = nn.ModuleList(nn.MultiheadAttention(8, 1) for _ in range(3))
    torch.save(unfused.state_dict(), "unfused.pt")
    apart = [f"{{n}}.{part}.{{*}}" for part in "qkv"]
    fuse = a_map(entry("{n}.in_proj_{*}", apart, {"concat": 0}))
    Path("fuse.json").write_text(json.dumps(fuse))
    run("convert", "unfused.pt", "fused.pt", "--map", "fuse.json")
    fused.load_state_dict(torch.load("fused.pt", weights_only=True))
    x = torch.randn(5, 8)
    for old, new in zip(unfused, fused, strict=True):
        weights = (old.q(x) @ old.k(x).T / 8**0.5).softmax(-1)
        torch.testing.assert_close(new(x, x, x)[0], old.out_proj(weights @ old.v(x)))
    ptfile.convert("fused.pt", "back.pt", map=a_map(entry(apart, "{n}.in_proj_{*}", {"split": 3})))
    back = torch.load("back.pt", weights_only=True)
    torch.testing.assert_close(back, dict(unfused.state_dict()), rtol=0, atol=0)


def test_outputs_lie_where_their_sources_lay_and_know_them():
    ptfile.save({"net": arrays("a", "1.q", "1.k", "b", "0.q", "0.k")}, "in.pt")
    fuse = a_map(entry("qk{n}", ["net.{n}.q", "net.{n}.k"], {"concat": 0}), entry("A", "net.a"))
    report = ptfile.convert("in.pt", "out.pt", map=fuse, rename="qk=w")
    expected = [("A", "net.a"), ("w1", "net.1.q"), ("net.b", "net.b"), ("w0", "net.0.q")]
    assert [(t.name, t.source_name) for t in report.tensors] == expected
    assert list(ptfile.load("out.pt")) == [name for name, _ in expected]


def test_ties_survive_and_each_name_is_treated_apart():
    weight = RANDOM.standard_normal((4, 6), "f4")
    ptfile.save({"embed": weight, "head": weight}, "in.pt")
    turn = {"permute": [1, 0]}
    copies = [entry("a", "embed"), entry("b", "head", {"cast": "float32"}), entry("c", "embed")]
    turned = [entry("x", "embed", turn), entry("y", "head", turn)]
    options = {"map": a_map(*copies, *turned), "transpose": "c", "tied": "drop"}
    report = ptfile.convert("in.pt", "out.safetensors", **options)
    assert {"b", "y"} <= {change.name for change in report.changes if change.kind == "tie"}
    assert {t.name: t.shape for t in report.tensors}["a"] == (4, 6)


def test_others_are_dropped_or_refused():
    found, report = mapped(arrays("a", "b"), a_map(entry("x", "a"), others="drop"))
    assert (list(found), report.excluded) == (["x"], ("b",))
    with pytest.raises(ptfile.UsageError, match="no entry reads 1 tensor: 'b'"):
        mapped(arrays("a", "b"), a_map(entry("x", "a"), others="error"))


def test_the_more_specific_entry_wins_in_any_order():
    source = arrays("m.h.0.w", "m.h.1.w", "m.vision.w", "m.w", "a", "b")
    entries = [
        entry("{*}", "m.{*}"),
        entry("v.{*}", "m.vision.{*}"),
        entry("layer.{n}", "m.h.{n}.w"),
        entry("last", "m.h.1.w"),
        entry("a", "b"),
        entry("b", "a"),
    ]
    names = dict(zip(("layer.0", "last", "v.w", "w", "b", "a"), source.values(), strict=True))
    for ordered in (entries, entries[::-1]):
        assert_same(mapped(source, a_map(*ordered))[0], names)


def test_an_entry_that_always_gives_way_is_refused_unless_its_outputs_are_made():
    with pytest.raises(ptfile.UnsupportedError, match=r"entry 1 .* 'x0' cannot be made"):
        mapped(arrays("h.0"), a_map(entry("x{n}", "h.{n}"), entry("y", "h.0")))
    found, _ = mapped(arrays("h.0"), a_map(entry("x{n}", "h.{n}"), entry("x0", "h.0")))
    assert list(found) == ["x0"]


def test_a_guessed_output_is_refused_until_it_is_accepted():
    guess = a_map(entry("x", "a"), guessed=["x"])
    with pytest.raises(ptfile.UnsupportedError, match=r"guesses where 'x'.*\"guess\""):
        mapped(arrays("a"), guess)
    assert list(mapped(arrays("a"), guess, accept="guess")[0]) == ["x"]


def test_an_exact_entry_replaces_what_a_pattern_would_make():
    source = arrays("h.0", "h.1", "special")
    found, _ = mapped(source, a_map(entry("x{n}", "h.{n}"), entry("x1", "special"), others="drop"))
    assert_same(found, {"x0": source["h.0"], "x1": source["special"]})


def test_placeholders_repeat_keep_their_zeros_and_gather_as_a_grid():
    source = arrays("1.1", "1.2", "s", *(f"l0{n}e{e}" for n in (1, 0) for e in (1, 0)))
    found, _ = mapped(
        source,
        a_map(
            entry("same{n}", ["{n}.{n}", "s"], {"concat": 0}),
            entry("all", "l{n}e{e}", {"stack": 0}),
            others="drop",
        ),
    )
    grid = np.stack([source[f"l0{n}e{e}"] for n in (0, 1) for e in (0, 1)])
    assert_same(found, {"same1": np.vstack([source["1.1"], source["s"]]), "all": grid})


def test_layers_with_unequal_numbers_of_experts_are_refused():
    with pytest.raises(ptfile.UnsupportedError, match=r"gathers 2 for \{e\} in one place, but 1"):
        mapped(arrays("0.0", "0.1", "1.0"), a_map(entry("x{n}", "{n}.{e}", {"stack": 0})))


STACK, CONCAT = {"stack": 0}, {"concat": 0}
MISTAKES = [
    ({"to": "x", "form": "a"}, "no key 'form'; the nearest: 'from'"),
    ({"to": "x"}, 'needs "from"'),
    (entry("x", []), '"from" is an empty list'),
    (entry("x", 3), '"from" takes names, not 3'),
    (entry("x", "a", {"premute": [1, 0]}), "the nearest: 'permute'"),
    (entry("x", "a", {"transpose": [1, 0]}), 'use "permute", which takes a list of axes'),
    (entry("x.*", "h.*"), "a map has no globs: write {*}"),
    (entry("x", "a", {"permute": [1, 0], "cast": "int8"}), "a step is just one of"),
    (entry("x", "a", {"permute": [True, 0]}), '"permute" takes a list of axes'),
    (entry("x", "a", {"concat": 0, "axis": 1}), '"concat" has no "axis"'),
    (entry("x", "a", {"cast": "flaot16"}), "the nearest: 'float16'"),
    (entry("x", "a", {"slice": "0-3"}), '"slice" takes an index'),
    (entry("x", "a", {"slice": "..., :7"}), "reaches beyond"),
    (entry("x", "a", {"reshape": [5, -1]}), "from 'a': \"reshape\": <Tensor"),
    (entry("x", "a", {"split": 3}), "no 3 equal parts"),
    (entry("x", "a", {"split": 2}), 'makes 2 tensors, and "to" has 1 name'),
    (entry("x", "a", {"split": 10**12}), "too many tensors"),
    (entry("x", "a", *[{"split": 4}, CONCAT] * 16), "too many tensors"),
    (entry("x", "a", *[CONCAT] * 33), "more than 32 steps"),
    (entry("x{i}", "a", {"unstack": 2}), "nothing along axis 2"),
    (entry("x", "{a"), "stray brace"),
    (entry("x{n}", "{n}{m}"), "nothing between them"),
    (entry("x{n}", "1{n}"), "a digit next to {n}"),
    (entry("x{*}", "{*}.{*}"), "{*} more than once"),
    (entry("x", "{*}", STACK), "{*} must be in both"),
    (entry("x{m}", "h.{n}.q"), '"to" lacks {n}'),
    (entry("x{m}", "a"), '"from" lacks {m}'),
    (entry(["x{n}", "y"], "h.{n}.q"), "the same placeholders"),
    (entry("x", ["e.{e}", "a"], STACK), "must be alone"),
    (entry("x{n}", "h.{n}.z"), "'h.{n}.z' matches nothing; the nearest: 'h."),
    (entry("x{n}", ["h.{n}.q", "h.{n}.k"], CONCAT), "there is 'h.1.q', but no 'h.1.k'"),
    (entry("x", "e.{e}", STACK), "no 'e.1'; gathered numbers"),
    (entry("x", "b"), "'x' is made twice: here from 'b', and by entry 1 from 'a'"),
    (entry("b", "a"), "a tensor of that name is kept too"),
]


@pytest.mark.parametrize(("bad", "message"), MISTAKES)
def test_a_mistake_names_the_file_and_the_entry(bad, message):
    Path("m.json").write_text(json.dumps(a_map(entry("x", "a"), bad)))
    with pytest.raises(ptfile.Error, match=r"m\.json: entry 2 \('.*" + re.escape(message)):
        mapped(arrays("a", "b", "h.0.q", "h.0.k", "h.1.q", "e.0", "e.2"), "m.json")
    assert files_here() == ["in.pt", "m.json"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (b'{"version": 1,\n  "tensors" []}', "line 2, column 13"),
        (b'{"tensors": [1,\r\n]}', "comma"),
        (b"// mine\n{}", "JSON has no comments"),
        (b"", "line 1, column 1"),
        (b'{"comment": "\xe9"}', "not text in UTF-8"),
        (b"[" * 200_000, "nested too deeply"),
        (b"[]", "must be a JSON object"),
        (b'{"tensors": []}', 'needs "version": 2'),
        (b'{"version": true, "tensors": []}', '"version" takes 1 or 2, not true'),
        (b'{"version": 3, "new": 0}', "version 3.*upgrade"),
        (b'{"version": 1, "tensors": [], "other": 0}', "the nearest: 'others'"),
        (b'{"version": 1, "tensors": [], "others": "skip"}', '"keep", "drop" or "error"'),
        (b'{"version": 1, "tensors": [{"to": "x", "to": "y"}]}', "entry 1.*'to' is given twice"),
        (b'{"version": 1, "tensors": [], "drop": ["z"]}', "\"drop\": 'z' matches nothing"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_is_no_map_is_refused(text, message):
    Path("m.json").write_bytes(text)
    with pytest.raises(ptfile.Error, match=r"m\.json: .*" + message):
        mapped(arrays("a"), "m.json")


def test_an_absent_empty_or_huge_map_is_refused(monkeypatch):
    with pytest.raises(ptfile.UsageError, match="no such map file"):
        mapped(arrays("a"), "absent.json")
    with pytest.raises(ptfile.UsageError, match='needs "version"'):
        mapped(arrays("a"), {})
    monkeypatch.setattr(reading, "LARGEST_MAP", 100)
    with pytest.raises(ptfile.LimitError, match="too large for a map"):
        mapped(arrays("a"), FROZEN)


def test_a_cast_that_overflows_is_refused_and_one_that_underflows_is_reported():
    source, half = {"a": np.array([1e6, 1e-12], "f4")}, a_map(entry("x", "a", {"cast": "float16"}))
    with pytest.raises(ptfile.UnsupportedError, match=r"'x'.*too large.*bfloat16 in the map"):
        mapped(source, half)
    found, report = mapped(source, half, accept="overflow")
    assert found["x"].tolist() == [np.inf, 0]
    assert {("overflow", "x"), ("underflow", "x")} <= {(c.kind, c.name) for c in report.changes}
    with pytest.raises(ptfile.UsageError, match=r"entry 1.*int8 cannot"):
        mapped(source, a_map(entry("x", "a", {"cast": "int8"}, {"reshape": [1, 2]})))


def test_a_map_reads_the_same_in_any_encoding_and_from_a_url():
    text = json.dumps(a_map(entry("é", "a")), indent=1, ensure_ascii=False).replace("\n", "\r\n")
    for encoding in ("utf-8-sig", "utf-16", "utf-16-be"):
        Path("m.json").write_bytes(text.encode(encoding))
        assert list(mapped(arrays("a"), "m.json")[0]) == ["é"]
    with WebServer(".") as server:
        assert list(mapped(arrays("a"), f"{server.url}/m.json")[0]) == ["é"]


def test_the_search_for_patterns_is_linear():
    source = arrays(*(f"h.{n}.e.{e}" for n in range(100) for e in range(3)), shape=(1,))
    entries = [entry(f"x{n}", f"h.{n}.e.{{e}}", STACK) for n in range(100)]
    found, _ = mapped(source, a_map(*entries), limits=ptfile.Limits(names=10 * len(source)))
    assert len(found) == 100


def test_a_rename_of_a_full_name_points_to_maps():
    ptfile.save({"net": arrays("fc.w")}, "in.pt")
    _, said = run("convert", "in.pt", "out.pt", "--rename", r"^net\.fc=x", status=2)
    assert "full names such as 'net.fc.w'; --map works on those" in said
    assert "--map" not in run("convert", "in.pt", "out.pt", "--rename", "zzz=x", status=2)[1]
