"""The pages that a notebook shows for a checkpoint and for the reports of stats, diff and match."""

import re
from dataclasses import replace
from xml.etree import ElementTree

import numpy as np
import pytest

import ptfile
from tests.support import STATE, written

HOSTILE = "\"'><script>x</script>&amp;$a$\x1b\u202e"
SHOWN = "\"'><script>x</script>&amp;$a$\\x1b\\u202e"
# All of these pass JupyterLab's sanitiser.
TAGS = "div span b i br details summary table thead tbody tr th td"
ATTRIBUTES = {"class", "style", "title", "open"}
MANY = 50_000


def parsed(subject):
    page = subject._repr_html_()
    assert len(page) < 1_000_000
    root = ElementTree.fromstring(page.replace("<br>", "<br/>").replace(" open>", ' open="">'))
    assert {node.tag for node in root.iter()} <= set(TAGS.split())
    assert {name for node in root.iter() for name in node.attrib} <= ATTRIBUTES
    return root


def text(node):
    return "".join(node.itertext())


def unclicked(subject):
    """The page without what is folded away."""
    root = parsed(subject)
    for fold in list(root.iter("details")):
        if "open" not in fold.attrib:
            del fold[1:]
    return root


def rows(root):
    return {text(row[0]): [text(cell) for cell in row[1:]] for row in root.iterfind(".//tbody/tr")}


def floats(*values):
    return np.array(values, "f4")


def test_stats_has_the_figures_and_a_bar_for_each_bin():
    tree = {"w": floats(0, 0, 0, 0, 4, 8), "bad": floats(np.nan, np.inf), "n": np.array(12345)}
    root = parsed(ptfile.stats(tree | {"empty": floats()}))
    assert list(rows(root)) == ["bad", "w", "empty", "n"]
    assert rows(root)["w"] == ["float32[6]", "", "0", "8", "2", "3.35", "8.94", "4"]
    assert rows(root)["bad"][:2] == ["1", "1"] and rows(root)["n"] == ["int64", "12,345"]
    heights = [int(re.search(r"top:(\d+)", bar.get("style"))[1]) for bar in root.iter("i")]
    assert heights == [16, 0, 0, 0, 4, 0, 0, 4]


def test_diff_shows_each_kind_of_difference():
    a = {"w": floats(3, 5), "s": floats(1), "gone": floats(1), "z": floats(1), "epoch": 1}
    b = {"w": floats(3, 4), "s": floats(1, 2), "new": floats(1), "z": floats(0), "epoch": 2}
    assert rows(unclicked(ptfile.diff(a, b))) == {
        "gone": [],
        "new": [],
        "s": ["float32[1]", "float32[2]", ""],
        "w": ["float32[2]", "1", "1", "0.25", "0.2", ""],
        "z": ["float32[1]", "1", "1", "inf", "inf", ""],
        "epoch": ["1", "2"],
    }
    assert "no differences" in text(parsed(ptfile.diff(a, a)))


def test_match_shows_its_rules_and_what_they_leave():
    weight = np.arange(6, dtype="f4").reshape(2, 3)
    report = ptfile.match({"fc": weight}, {"kernel": weight.T, "odd": floats(7, 9, 11, 2, 40)})
    assert rows(unclicked(report)) == {"fc": ["kernel", "transposed", "1", "-"], "odd": ["[5]"]}
    report = ptfile.match({"fc.weight": weight}, {"fc.weight": np.ones((2, 4))}, by="names")
    assert rows(unclicked(report)) == {"fc.weight": ["[2, 4]", "fc.weight", "[2, 3]"]}


def test_text_from_a_file_stays_text():
    one = floats(1, 2)
    a = {HOSTILE: one, f"{HOSTILE}2": one, "v": HOSTILE, "x" * 100_000 + "end": floats(np.nan)}
    b = {HOSTILE: one * 7, f"{HOSTILE}3": one, "v": [HOSTILE]}
    for report in (ptfile.stats(a), ptfile.diff(a, b), ptfile.match(a, b)):
        shown = text(parsed(replace(report, file=f"{HOSTILE}/{HOSTILE}")))
        assert f"{SHOWN}/{SHOWN}" in shown and shown.count(SHOWN) > 2
        assert "xxxend" in shown and len(shown) < 3000
    with ptfile.open(written(a)) as checkpoint:
        assert f"tied to {SHOWN}2" in text(parsed(checkpoint))


def multiplied(report, field):
    """With the first row 50,000 times over, and the second among them."""
    dull, notable = getattr(report, field)
    many = [replace(dull, name=f"t{n}") for n in range(MANY - 1)]
    return replace(report, **{field: (*many[:40_000], notable, *many[40_000:])})


@pytest.mark.parametrize(
    ("call", "sides", "field"),
    [
        (ptfile.stats, [(1, np.nan)], "tensors"),
        (ptfile.stats, [(np.inf, np.nan)], "tensors"),
        (ptfile.diff, [(1, 2), (1.1, 9)], "changed"),
        (ptfile.diff, [(1, 2), (0, np.nan)], "changed"),
        (ptfile.match, [(1, 2), (1, 900)], "tensors"),
    ],
)
def test_a_vast_report_keeps_the_row_that_matters_and_counts_the_rest(call, sides, field):
    trees = [{"dull": floats(x, 0, 0), "notable": floats(y, y)} for x, y in sides]
    root = unclicked(multiplied(call(*trees), field))
    assert "notable" in rows(root) and len(rows(root)) < 30
    root = parsed(multiplied(call(*trees), field))
    shown = [name for name in rows(root) if re.fullmatch(r"t\d+|notable", name)]
    note = f"{MANY - len(shown):,} more are left out; the report's .{field} has them all"
    assert note in root.itertext()


def test_a_checkpoint_opens_its_model_and_marks_a_tie_that_folding_would_hide():
    model = {f"layers.{n}.{part}": floats(n) for n in range(6) for part in "wb"}
    model["head"] = model["layers.3.w"]
    tree = {"model": model, "optimizer": {"moment": floats(1)}, "config": {"rate": 1}}
    with ptfile.open(written(tree)) as checkpoint:
        shown = text(unclicked(checkpoint))
    assert "0..2 (3 x)" in shown and "4..5 (2 x)" in shown
    assert "tied to model.head" in shown and "tied to model.layers.3.w" in shown
    assert "moment" not in shown and "rate" not in shown


def test_a_wide_checkpoint_opens_no_more_than_a_screen():
    model = {f"block{n}.{part}": floats(n) for n in range(30) for part in "ab"}
    model["block9.b"] = model["block9.a"]
    with ptfile.open(written({"state_dict": model})) as checkpoint:
        shown = text(unclicked(checkpoint))
    assert "block29" in shown and "float32" not in shown and shown.count("has ties") == 1


def test_the_notebook_view_is_escaped_and_stays_small():
    tree = {f"x{i}.y{j}": STATE["norm.steps"] for i in range(250) for j in range(200)}
    with ptfile.open(written({"<script>": "<img src=x>", "many": tree})) as checkpoint:
        page = checkpoint._repr_html_()
        assert checkpoint._ipython_key_completions_() == list(checkpoint)
    assert "&lt;script&gt;" in page and "<script" not in page and "<img" not in page
    assert "int64[3]" in page and "50,000 tensors" in page
    assert len(page) < 500_000
