"""On a terminal of 80 columns, a tensor takes one line, and no name or command is broken."""

import numpy as np
import pytest

import ptfile
from ptfile.cli import terminal
from ptfile.cli.narrow import wrap
from tests.support import run

NAMES = [f"model.layers.{n}.post_attention_layernorm.weight" for n in (9, 29)]
COMMANDS = [("ls", "a.pt"), ("stats", "a.pt"), ("diff", "a.pt", "b.pt")]


def save(prefix):
    values = np.random.default_rng(0).normal(size=(100, 20)).astype("f4")
    for file, scale in (("a.pt", 1), ("b.pt", 1.01)):
        ptfile.save({prefix + name: values * scale for name in NAMES}, file)


def get_lines(words):
    return run(*words, status=int(words[0] == "diff"))[0].splitlines()


@pytest.mark.parametrize("words", COMMANDS)
@pytest.mark.parametrize("prefix", ["", "base_model.model.language_model."])
def test_each_tensor_has_one_line(monkeypatch, words, prefix):
    save(prefix)
    assert all(prefix + name in "".join(get_lines(words)) for name in NAMES)
    monkeypatch.setattr(terminal, "is_terminal", lambda: True)
    monkeypatch.setenv("COLUMNS", "80")
    lines = get_lines(words)
    rows = [line.removeprefix("~ ").split() for line in lines if "layernorm" in line]
    assert max(map(len, lines)) <= 80 and min(map(len, rows)) > 3
    if prefix:
        assert f"… stands for '{prefix}model.layers.'" in lines
    assert [row[0].replace("…", "model.layers.") for row in rows] == NAMES


def test_an_error_gives_its_cause_and_its_advice_a_line_each():
    text = "error: no tensor 'a b; c' is here; run: ptfile convert 'my model.pt' out.safetensors"
    assert wrap(text, 24, len, by_clause=True).splitlines() == [
        "error: no tensor",
        "  'a b; c' is here;",
        "  run:",
        "  ptfile convert 'my model.pt' out.safetensors",
    ]
