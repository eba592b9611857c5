"""What `merge` takes from which source: the main one, weights by layer, and a run's checkpoints."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import ptfile
from tests.support import run


def filled(value, *names):
    return {name: np.full(2, value, "f4") for name in names}


def firsts(path):
    return {name: values.flat[0] for name, values in ptfile.load(path).items()}


@pytest.mark.parametrize(
    ("weights", "base", "main"),
    [
        (None, None, 2),
        ([1, 0.5, -2], None, 0),
        ([1, 1, 0], None, 1),
        ([1, 2, 3], "./2.safetensors", 1),
    ],
)
def test_integers_and_metadata_are_the_main_sources(weights, base, main):
    paths = [f"{n}.safetensors" for n in range(3)]
    for n, path in enumerate(paths):
        ptfile.save(filled(n, "w") | {"count": np.array(n)}, path, metadata={"by": path})
    assert ptfile.merge(paths, "out.safetensors", weights, base=base).file == paths[main]
    with ptfile.open("out.safetensors") as merged:
        assert merged.metadata["by"] == paths[main] and merged["count"].numpy() == main


def test_an_optimizers_state_is_the_main_sources_and_others_need_none():
    def trained(steps):
        layer = torch.nn.Linear(2, 2)
        optimizer = torch.optim.Adam(layer.parameters())
        for _ in range(steps):
            layer(torch.randn(2)).sum().backward()
            optimizer.step()
        return {"model": layer.state_dict(), "optimizer": optimizer.state_dict()}

    trees = [trained(2), trained(5), trained(0)]
    report = ptfile.merge(trees, "out.pt", [1, 2, -2])
    state = torch.load("out.pt")["optimizer"]["state"]
    torch.testing.assert_close(state, trees[1]["optimizer"]["state"], rtol=0, atol=0)
    assert "optimizer.state.0.exp_avg" in [change.name for change in report.changes]


@pytest.mark.parametrize(
    "options",
    [
        {"weights": [0.9, 0.1]},
        {"weights": [0.05, 0.95], "method": "slerp"},
        {"weights": [0.7, 0.6], "base": "b.pt"},
    ],
)
def test_a_tensor_that_is_equal_in_all_sources_stays_bit_for_bit(options):
    equal = {"ids": np.arange(77, dtype="f4"), "mask": np.array([-0.0, -np.inf], "f4")}
    late = np.arange(300_000, dtype="f4")
    ptfile.save(equal | {"late": late}, "a.pt")
    late[-1] = 0
    ptfile.save(equal | {"ids": equal["ids"].astype("f2"), "late": late}, "b.pt")
    ptfile.merge(["a.pt", "b.pt"], "out.pt", **options)
    merged = ptfile.load("out.pt")
    assert all(merged[name].tobytes() == values.tobytes() for name, values in equal.items())
    assert 0 < merged["late"][-1] < 299_999


def test_the_last_glob_that_matches_gives_the_weights():
    names = ("h.0.mlp.w", "h.0.attn.w", "h.1.mlp.w", "norm")
    for value in (0, 8):
        ptfile.save(filled(value, *names), f"{value}.pt")
    rules = ("h.1=0,0", "*.mlp.*=0.25,0.75", "h.1=0.5,0.5", "1,0")
    run("merge", "0.pt", "8.pt", "-o", "a.pt", *(f"--weights={rule}" for rule in rules))
    assert firsts("a.pt") == dict(zip(names, (6, 0, 4, 0), strict=True))
    ptfile.merge(["0.pt", "8.pt"], "b.pt", {"norm": [0, 1]})
    assert firsts("b.pt") == dict(zip(names, (4, 4, 4, 8), strict=True))
    for weights, message in (({"*.ffn.*": [0, 1]}, "matches nothing"), ("norm=1", "1 number")):
        with pytest.raises(ptfile.UsageError, match=message):
            ptfile.merge(["0.pt", "8.pt"], "c.pt", weights)


def test_a_glob_for_one_tied_name_holds_for_the_others():
    a, b = torch.zeros(2), torch.ones(2)
    ptfile.merge([{"x": a, "y": a}, {"x": b, "y": b}], "out.pt", {"y": [0, 1]})
    merged = torch.load("out.pt")
    assert merged["x"].data_ptr() == merged["y"].data_ptr() and merged["x"].eq(1).all()


@pytest.mark.parametrize("nest", [dict, lambda state: {"model": state}])
def test_mismatch_first_gives_the_first_sources_names_and_shapes(nest):
    a = filled(2, "w", "head", "old")
    b = filled(4, "w", "new") | {"head": np.ones(3, "f4")}
    report = ptfile.merge([nest(a), nest(b)], "out.pt", mismatch="first")
    merged = ptfile.load("out.pt")
    found = {name: values.tolist() for name, values in merged.get("model", merged).items()}
    assert found == {"w": [3, 3], "head": [2, 2], "old": [2, 2]}
    listed = {
        c.name.removeprefix("model."): c.reason for c in report.changes if c.kind == "mismatch"
    }
    assert listed == {"head": "first", "old": "first", "new": "left out"}


@pytest.mark.parametrize(
    "names",
    [
        ["run-2024.12.29", "run-2024.12.30", "run-2025.01.02"],
        ["run-2024.11", "run-2024.12", "run-2025.01"],
        ["29.12.2024", "30.12.2024", "02.01.2025"],
        ["12-29-2024", "12-30-2024", "01-02-2025"],
        ["29Dec2024", "30Dec2024", "02Jan2025"],
        ["2024-Nov-30", "2024-Dec-1", "2025-January-2"],
        ["20241230_235959", "20241231_000000", "20241231_010000"],
        ["2024.12.30-9.59.00", "2024.12.30-10.00.00", "2024.12.30-10.01.00"],
        ["2024-01-05_09-15-30", "2024-01-05_10-20-05", "2024-01-05_11-25-12"],
        ["24-01-05_09-15-30", "24-01-05_10-20-05", "24-01-05_11-25-12"],
        [
            "2024-01-05_10-20-05_30.12.2024",
            "2024-01-05_10-20-05_31.12.2024",
            "2024-01-05_10-20-05_01.01.2025",
        ],
        ["2024-01-05_11-30AM", "2024-01-05_12-30PM", "2024-01-05_01-30PM"],
        ["23h_30.12.2024", "10h_31.12.2024", "09h_13.01.2025"],
        ["11-2024", "12-2024", "01-2025"],
        ["weights.01-2013.45", "weights.02-1987.52", "weights.03-1950.61"],
        ["step-500k", "step-1M", "step-1.5M"],
        ["tokens-500M", "tokens-1B", "tokens-2B"],
        ["weights.01-0.92", "weights.02-0.52", "weights.10-0.61"],
    ],
)
def test_last_orders_steps_and_dates(names):
    Path("run").mkdir()
    paths = [str(Path("run", f"{name}.pt")) for name in names]
    for path in paths:
        ptfile.save(filled(1, "w"), path)
    for sources in (paths[::-1], ["run"]):
        assert ptfile.merge(sources, "out.pt", last=2, dry_run=True).sources == tuple(paths[1:])


@pytest.mark.parametrize(
    "names", [["01-02-2025.pt", "02-01-2025.pt"], ["09-15-30.pt", "10-20-05.pt"]]
)
def test_last_refuses_dates_that_can_be_read_in_two_ways(names):
    with pytest.raises(ptfile.UsageError, match="cannot tell the day from the month"):
        ptfile.merge(names, "out.pt", last=1)


@pytest.mark.parametrize("pattern", ["checkpoint-{}/", "checkpoints/epoch={}.ckpt"])
def test_last_finds_the_checkpoints_of_a_run(pattern):
    Path("run/checkpoints").mkdir(parents=True)
    for step in (90, 100, 110):
        ptfile.save(filled(step, "w"), "run/" + pattern.format(step))
    for other in ("best.pt", "optimizer-120.pt", "tmp-checkpoint-120/", "checkpoints/last.ckpt"):
        ptfile.save(filled(0, "w"), f"run/{other}")
    run("merge", "run", "--last", "2", "-o", "out.pt")
    assert firsts("out.pt") == {"w": 105}
    assert "--last" in run("merge", "run", "-o", "all.pt", status=2)[1]


def test_a_run_with_two_series_is_refused():
    Path("run").mkdir()
    for name in ("ema_1", "ema_2", "model_1", "model_2"):
        ptfile.save(filled(0, "w"), f"run/{name}.pt")
    with pytest.raises(ptfile.UsageError, match=r"'ema_\*\.pt', 'model_\*\.pt'"):
        ptfile.merge("run", "out.pt", last=2)


def test_a_hundred_sharded_sources_need_few_open_files():
    resource = pytest.importorskip("resource")
    for step in range(100):
        ptfile.save(filled(step, *"abc"), f"run/checkpoint-{step}/", max_shard_size=8)
    subprocess.run(
        [sys.executable, "-m", "ptfile", "merge", "run", "--last", "100", "-o", "mean/"],
        check=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (96, 96)),
    )
    assert firsts("mean") == pytest.approx(dict.fromkeys("abc", 49.5))
