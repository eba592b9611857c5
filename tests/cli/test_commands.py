import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import ptfile
from ptfile.cli.group import COMMANDS
from tests.oracle import Net, saved, training_checkpoint
from tests.support import STATE, files_here, flipped, put, run, signature, written

PTFILE = [sys.executable, "-m", "ptfile"]
READERS = [command for command in COMMANDS if command != "fixtures"]  # it reads no file
POSIX = pytest.mark.skipif(os.name == "nt", reason="needs a pseudo-terminal")


@pytest.fixture(autouse=True)
def files(in_a_folder_of_its_own):
    put("good.pt", written(STATE | {"tied": STATE["head.weight"]}))
    put("bad.pt", flipped(written(), STATE["head.weight"]))
    put("page.pt", b"<html><title>Sign in</title>")


def on_a_terminal(*words):
    import pty

    ours, theirs = pty.openpty()
    environment = os.environ | {"COLUMNS": "80", "NO_COLOR": "", "TERM": "xterm", "PYTHONUTF8": "1"}
    with subprocess.Popen([*PTFILE, *words], stdout=theirs, stderr=theirs, env=environment):
        os.close(theirs)
        shown = b""
        try:
            while piece := os.read(ours, 1 << 16):
                shown += piece
        except OSError:  # how Linux says that the other side has closed
            pass
    os.close(ours)
    return shown.decode()


def test_ls_lists_and_counts_ties_once():
    assert run("ls", "good.pt")[0].splitlines() == [
        "stem.weight  float32  [4, 6]  96 B",
        "norm.steps   int64    [3]     24 B",
        "head.weight  float16  [2, 5]  20 B",
        "tied         float16  [2, 5]  20 B  tied",
        "4 tensors (1 tied), 37 parameters, 140 B",
    ]
    rows = json.loads(
        run("ls", "good.pt", "--json", "--include", "*.weight", "--exclude", "stem")[0]
    )
    assert [(r["name"], r["dtype"], r["shape"]) for r in rows] == [
        ("head.weight", "float16", [2, 5])
    ]


@pytest.mark.parametrize("file", ["good.pt", "page.pt", "absent.pt"])
def test_a_plain_ls_does_what_the_parsed_one_does(file):
    short, parsed = (
        subprocess.run([*PTFILE, "ls", *more, file], capture_output=True) for more in ([], ["--"])
    )
    assert (short.returncode, short.stdout, short.stderr) == (
        parsed.returncode,
        parsed.stdout,
        parsed.stderr,
    )
    assert short.returncode == (0 if file == "good.pt" else 2)
    assert b"Traceback" not in short.stderr


def test_ls_says_how_many_tensors_have_no_name():
    put("net.pt", saved(Net()))
    assert "2 unnamed tensors, 36 B; see --all" in run("ls", "net.pt")[1]
    assert "cached" in run("ls", "net.pt", "--all")[0]


@pytest.mark.parametrize("command", READERS)
def test_every_command_has_examples_json_and_the_same_failure(command):
    others = {"diff": ["good.pt"], "convert": ["out.pt"], "merge": ["good.pt", "-o", "out.pt"]}
    arguments = (others | {"match": ["good.pt"]}).get(command, [])
    assert f"  ptfile {command} " in run(command, "--help")[0].partition("Examples:")[2]
    assert json.loads(run(command, "good.pt", *arguments, "--json")[0])
    assert (
        "absent.pt: No such file"
        in run(command, "absent.pt", *[a.replace("out", "new") for a in arguments], status=2)[1]
    )


@pytest.mark.parametrize("command", READERS)
def test_text_from_a_file_is_escaped(command):
    put("odd.pt", written({"\x1b[2J\u202e\n": np.array([np.nan]), "\x1bv": "\x1b]0;title\7"}))
    renamed = ["out.npz", "--rename", "(?s).+=w"]
    others = {"diff": ["good.pt"], "convert": renamed, "merge": ["odd.pt", "-o", *renamed]}
    arguments = (others | {"match": ["good.pt"], "hash": ["--per-tensor"]}).get(command, [])
    status = int(command in ("stats", "diff", "match"))
    shown = "".join(run(command, "odd.pt", *arguments, status=status))
    assert shown and not re.search("[\x1b\7\u202e]", shown)


@POSIX
@pytest.mark.parametrize("command", ["ls", "stats"])
def test_a_terminal_gets_colour_and_fits_80_columns(command):
    put(
        "long.pt",
        written({"x" * 70: np.random.default_rng(0).normal(size=500), "short": np.ones(1)}),
    )
    shown = on_a_terminal(command, "long.pt")
    assert "\x1b[" in shown
    assert max(map(len, re.sub("\x1b.*?m", "", shown).splitlines())) <= 80
    assert ("█" in shown) is (command == "stats")


@POSIX
def test_long_work_shows_a_bar_on_a_terminal():
    ptfile.save(np.zeros(10_000_000), "large.pt")
    assert "converting" in on_a_terminal("convert", "large.pt", "out.npz")


def test_a_closed_pipe_is_no_error_and_standard_input_is_a_source():
    data = written({str(i): np.ones(1) for i in range(9000)})
    with subprocess.Popen([*PTFILE, "ls", "-"], stdin=-1, stdout=-1, stderr=-1) as process:
        process.stdin.write(data)
        process.stdin.close()
        assert process.stdout.readline().split()[:2] == [b"0", b"float64"]
        process.stdout.close()
        assert process.stderr.read() == b""
    assert process.returncode == 0


def test_version_and_completion():
    assert run("--version")[0].startswith(f"ptfile {ptfile.__version__} (")
    asking = {
        "_PTFILE_COMPLETE": "bash_complete",
        "COMP_WORDS": "ptfile convert --tr",
        "COMP_CWORD": "2",
    }
    assert subprocess.check_output(PTFILE, env=os.environ | asking).split() == [
        b"plain,--transpose"
    ]


def test_verify_goes_on_after_a_finding():
    out, err = run("verify", "page.pt", "bad.pt", "good.pt", "--json", status=1)
    lines = [json.loads(line) for line in out.splitlines()]
    assert [(line["file"], line["ok"]) for line in lines] == [
        ("page.pt", False),
        ("bad.pt", False),
        ("good.pt", True),
    ]
    assert lines[1]["problems"][0]["tensors"] == ["head.weight"]
    assert "3 files: 2 with findings, 1 ok" in err
    assert "good.pt: ok" in run("verify", "absent.pt", "good.pt", status=2)[0]


def test_convert_reports_hints_and_refuses_to_overwrite():
    put("last.ckpt", saved(training_checkpoint()))
    assert "would write" in run("convert", "last.ckpt", "m.safetensors", "--dry-run")[1]
    out, err = run("convert", "last.ckpt", "m.safetensors", "--metadata", "a=b=c")
    assert not out and "--key state_dict" in err and "'epoch'" in err
    assert ptfile.open("m.safetensors").metadata["a"] == "b=c"
    assert "--force" in run("convert", "good.pt", "m.safetensors", status=2)[1]
    run("convert", "m.safetensors", "m.safetensors", "--force", "--key", "state_dict")
    assert "head.bias" in ptfile.open("m.safetensors")


def test_salvage_exits_1_and_damage_without_it_2():
    before = files_here()
    assert "--salvage" in run("convert", "bad.pt", "out.pt", status=2)[1]
    assert files_here() == before
    assert "lost: head.weight" in run("convert", "bad.pt", "out.pt", "--salvage", status=1)[1]


def test_scan_shows_the_line_that_makes_an_acceptable_copy():
    put("my net.pt", saved(Net()))
    out = run("scan", "my net.pt", status=1)[0]
    assert "ptfile convert 'my net.pt' clean.pt" in out
    run("convert", "my net.pt", "clean.pt")
    assert "accepts" in run("scan", "clean.pt")[0]
    run("scan", "my net.pt", "--allow", "torch.nn.*", "--allow", "tests.oracle.Net")


def test_stats_and_diff_have_strict_json_and_exit_1_on_a_finding():
    put("nan.pt", written(STATE | {"head.weight": np.full((2, 5), np.nan, "f2")}))
    assert (
        json.loads(run("stats", "nan.pt", "--json", "--sort", "nan", status=1)[0])[0]["nan"] == 10
    )
    assert (
        json.loads(run("diff", "nan.pt", "good.pt", "--json", status=1)[0])["changed"][0]["max_abs"]
        == "Infinity"
    )
    assert run("diff", "good.pt", "good.pt")[0] == ""


def test_join_member_and_limit():
    data = written()
    put("m.part0", data[:300]), put("m.part1", data[300:])
    run("convert", "--join", "m.part*", "whole.pt")
    assert signature(ptfile.load("whole.pt")) == signature(STATE)
    put("two.pt", data + written({"other": np.ones(1)}))
    assert "--member" in run("ls", "two.pt", status=2)[1]
    assert run("ls", "two.pt", "--member", "1")[0].startswith("other")
    assert "--limit names=N" in run("ls", "good.pt", "--limit", "names=2", status=2)[1]


@pytest.mark.parametrize("jobs", [1, 2])
def test_a_folder_is_searched_converted_and_resumed(jobs):
    for name in ("runs/a/last.ckpt", "runs/b/last.ckpt", "runs/b/weights"):
        put(name, written())
    put("runs/notes.txt", b"no checkpoint"), put("runs/page.pth", b"Not Found")
    ptfile.convert("good.pt", "runs/hub", max_shard_size=40)
    found = run("info", "--recursive", "runs", "--json", "--jobs", jobs, status=2)[0].splitlines()
    assert sorted(json.loads(line)["ok"] for line in found) == [False, True, True, True, True]
    converting = ("convert", "--recursive", "runs", "--out-dir", "runs/out", "--jobs", jobs)
    assert "4 ok" in run(*converting, status=2)[1]
    assert signature(ptfile.load("runs/out/a/last.safetensors")) == signature(STATE)
    Path("runs/out/b/last.safetensors").write_bytes(written(format="safetensors")[:-9])
    summary = run(*converting, status=2)[1].splitlines()[-1]
    assert "3 skipped" in summary and "1 ok" in summary
    assert len(run("scan", "runs/*/last.ckpt", "--json")[0].splitlines()) == 2


def test_two_sources_with_one_output_are_refused():
    put("good.pth", written())
    assert "both" in run("convert", "good.pt", "good.pth", "--out-dir", "out", status=2)[1]


def test_an_output_is_skipped_only_if_it_holds_what_would_be_written():
    for _ in range(2):
        run("convert", "bad.pt", "--out-dir", "out", "--salvage", status=1)
    ptfile.convert("good.pt", "out/good.safetensors")
    assert (
        "--force"
        in run("convert", "good.pt", "--out-dir", "out", "--dtype", "float64", status=2)[1]
    )


def test_convert_takes_its_target_as_merge_does():
    run("convert", "good.pt", "-o", "out.npz")
    assert ptfile.diff("good.pt", "out.npz").compared


def test_a_plain_convert_imports_nothing_for_merges_folders_or_numbers(tmp_path):
    ptfile.save({"w": np.ones(3)}, tmp_path / "in.pt")
    code = "import atexit, sys; atexit.register(lambda: print(*sys.modules)); import ptfile.cli.main as m; m.main()"
    words = ["convert", tmp_path / "in.pt", tmp_path / "model.safetensors"]
    done = subprocess.run(
        [sys.executable, "-c", code, *words], capture_output=True, text=True, check=True
    )
    imported = set(done.stdout.split())
    assert "ptfile.formats.safetensors" in imported
    slow = ("editing.merges", "editing.adapters", "writing.folder_config", "models.side_files")
    assert not imported & {"numpy", "rich", *(f"ptfile.{name}" for name in slow)}
