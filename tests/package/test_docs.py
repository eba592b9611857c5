"""Runs the examples of the README and docs/, all in one folder with the sample checkpoint.

A `python` block must run. In a `console` block, what follows each `$ ` line is its output, where
`...` stands for any text. Blocks marked `sh` or `py` need things that a test does not have.
"""

import re
import shlex
import shutil
from fnmatch import fnmatchcase
from pathlib import Path

import pytest
from click.testing import CliRunner

import ptfile
from ptfile.cli.group import cli
from ptfile.losses import KINDS
from tests.support import ROOT

PAGES = [
    ROOT / "README.md",
    ROOT / "CONTRIBUTING.md",
    ROOT / "CHANGELOG.md",
    ROOT / "SECURITY.md",
    *sorted(ROOT.glob("docs/*.md")),
]
PAGE = pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)


def run_block(language, block, namespace):
    if language == "python":
        exec(block, namespace)
        return
    for command, expected in re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", block, re.M):
        result = CliRunner().invoke(cli, shlex.split(command)[1:], catch_exceptions=False)
        pattern = expected.replace("[", "[[]").replace("...\n", "...").replace("...", "*")
        assert result.exit_code < 2, result.output
        output = re.sub(r"(?<=\w)\\(?=\w)", "/", result.output)  # as Windows joins paths
        assert not expected or fnmatchcase(output, pattern), output


def files():
    return {p: (p.stat().st_ino, p.stat().st_mtime_ns) for p in Path().rglob("*") if p.is_file()}


@pytest.mark.filterwarnings("ignore::ptfile.FileWarning")
def test_the_examples_run_and_no_two_write_one_file():
    shutil.copytree(ROOT / "examples", "examples")
    shutil.copy("examples/tiny.ckpt", "last.ckpt")
    for page in PAGES:
        text, namespace = page.read_text(encoding="utf-8"), {}
        for language, block in re.findall(r"^```(python|console)\n(.*?)^```", text, re.M | re.S):
            before = files()
            run_block(language, block, namespace)
            assert before.items() <= files().items(), block


@PAGE
def test_the_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)", page.read_text("utf-8")):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            titles = re.findall(r"^#+ (.*)", linked.read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", t.lower()).replace(" ", "-") for t in titles]


def test_the_reference_covers_every_public_name_and_limit():
    reference = (ROOT / "docs" / "api.md").read_text(encoding="utf-8")
    assert [name for name in ptfile.__all__ if not re.search(rf"`{name}\b", reference)] == []
    limits = (ROOT / "docs" / "limits.md").read_text(encoding="utf-8")
    for name, default in ptfile.Limits()._asdict().items():
        assert f"| `{name}` | {default:,} " in limits


def test_the_table_of_losses_is_that_of_the_code():
    page = (ROOT / "docs" / "refusals.md").read_text(encoding="utf-8")
    assert dict(re.findall(r"^\| `(\w+)` \| (.*) \|$", page, re.M)) == KINDS


def test_the_architecture_names_only_modules_that_exist():
    page = (ROOT / "docs" / "architecture.md").read_text(encoding="utf-8")
    paths = [path.with_suffix("").as_posix() for path in (ROOT / "src").rglob("*")]
    paths += [path.with_suffix("").as_posix() for path in (ROOT / "tests").rglob("*.py")]
    named = re.findall(r"`(\w+/[\w/]*)[.\w]*`", page)
    assert len(named) > 40
    assert [n for n in named if not any(p.endswith(f"/{n.rstrip('/')}") for p in paths)] == []
