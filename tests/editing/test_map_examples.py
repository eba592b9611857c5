"""A learnt map converts the checkpoints of which its example proves it right, and no others."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

import ptfile
from tests.support import run


def model(layers=2, tokens=20, width=6, **others):
    tree = {"embed.weight": torch.randn(tokens, width)}
    for n in range(layers):
        tree[f"h.{n}.weight"] = torch.randn(4, width)
        tree[f"h.{n}.alpha"] = torch.tensor(0.1)
        tree[f"h.{n}.bias"] = torch.zeros(4)
    return tree | others


def port(tree):
    kept = {name: tensor for name, tensor in tree.items() if name.startswith(("h.", "embed"))}
    return {f"x.{name}": tensor.float() for name, tensor in kept.items() if "weight" in name}


def learn(tree, port=port):
    report = ptfile.match(tree, port(tree), write="map.json", force=True)
    assert report.ok
    return report


def assert_converts(tree, port=port, **options):
    ptfile.convert(tree, "out.pt", map="map.json", force=True, **options)
    torch.testing.assert_close(torch.load("out.pt"), port(tree), rtol=0, atol=0)


def assert_refused(tree, message):
    torch.save(tree, "other.pt")
    with pytest.raises(ptfile.UnsupportedError, match=message):
        ptfile.convert("other.pt", "refused.pt", map="map.json")
    with pytest.raises(ptfile.UnsupportedError, match=message):
        ptfile.load("other.pt", map="map.json")
    assert not Path("refused.pt").exists()


def test_the_record_has_a_line_for_each_kind_of_tensor():
    report = learn(model(layers=12, mask=torch.tensor(-np.inf)))
    assert len(report.assumed) == 25
    assert json.loads(Path("map.json").read_text())["example"] == [
        {"name": "embed.weight", "shape": [20, 6]},
        {"name": "h.{n}.weight", "shape": [4, 6]},
        {"name": "h.{n}.alpha", "shape": [], "value": float(np.float32(0.1))},
        {"name": "h.{n}.bias", "shape": [4], "value": 0},
        {"name": "mask", "shape": [], "value": "-inf"},
    ]
    assert_converts(model(mask=torch.tensor(-np.inf)))


def test_more_layers_more_tokens_and_another_dtype_are_converted():
    learn(model())
    assert_converts(model(layers=11, tokens=23))
    assert_converts({name: tensor.bfloat16() for name, tensor in model().items()})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"h.1.alpha": torch.tensor(0.4)}, "'h.1.alpha' is 0.4, and was 0.1"),
        ({"h.2.bias": torch.tensor([0, 0, 0, 1e-9])}, "'h.2.bias' is not constant"),
        ({"h.2.weight": torch.ones(8, 6)}, r"'h.2.weight' is \[8, 6\], and was \[4, 6\]"),
        ({"embed.weight": torch.ones(20, 8)}, r"'embed.weight' is \[20, 8\]"),
        ({"h.0.gate": torch.ones(2)}, "would drop 'h.0.gate', which its example did not have"),
    ],
)
def test_what_the_example_did_not_show_is_refused(change, message):
    learn(model())
    assert_refused(model(layers=3) | change, f"{message}.*learn the map from")


def test_the_ways_on_work():
    learn(model())
    other = model(gate=torch.ones(2)) | {"h.1.alpha": torch.tensor(2.0)}
    assert_converts(other, exclude=["gate", "*.alpha"])
    assert_converts(other, accept="mismatch")


def test_a_table_that_is_cut_must_keep_its_rows():
    learn(model(), lambda tree: {"tokens": tree["embed.weight"][:16]})
    assert_refused(model(tokens=23), "'embed.weight' is")


def test_an_alpha_counts_even_as_an_integer():
    learn(model(alpha=torch.tensor(4)))
    assert_refused(model(alpha=torch.tensor(1)), "'alpha' is 1, and was 4")


def test_a_factor_needs_the_scalar_that_it_may_have_come_from():
    example = [{"name": "w", "shape": [2]}, {"name": "alpha", "shape": [], "value": 2}]
    entry = {"to": "w", "from": "w", "steps": [{"scale": 0.5}]}
    learnt = {"version": 2, "others": "drop", "tensors": [entry], "example": example}
    Path("map.json").write_text(json.dumps(learnt))
    assert_refused({"w": torch.ones(2)}, "there is no 'alpha'")


def test_counters_buffers_unused_weights_and_an_optimizer_may_vary():
    def extras(step):
        return {
            "bn.num_batches_tracked": torch.tensor(step),
            "index": torch.zeros(3 + step).long(),
            "pooler": torch.randn(3 + step),
            "optimizer.state.0.step": torch.tensor(float(step)),
            f"optimizer.state.{step}.exp_avg": torch.zeros(3),
        }

    learn(model(**extras(0)))
    assert_converts(model(**extras(7)))


def with_head(tree, head=None):
    return tree | {"lm_head.weight": tree["embed.weight"].clone() if head is None else head}


def port_with_head(tree):
    return port(tree) | {"x.lm_head.weight": tree.get("lm_head.weight", tree["embed.weight"]).T}


@pytest.mark.parametrize("store", [with_head, dict])
def test_a_tied_head_may_be_stored_or_not_but_must_be_tied(store):
    learn(store(model()))
    assert_converts(model())
    assert_converts(with_head(model()))
    assert_refused(with_head(model(), torch.randn(20, 6)), "'lm_head.weight'")


def test_a_head_that_the_map_reads_is_taken_from_the_embedding_that_it_was_tied_to():
    ptfile.match(tied := with_head(model()), port_with_head(tied), write="map.json")
    assert_converts(model(), port_with_head, accept="guess")


def test_a_guess_exits_1_also_by_names():
    torch.save({"fc.weight": torch.ones(2, 3)}, "a.pt")
    torch.save({"head.weight": torch.ones(2, 3)}, "b.pt")
    assert "guesses" in run("match", "a.pt", "b.pt", "--by", "names", status=1)[0]


def test_by_names_does_not_cross_two_attentions():
    def layer(*kinds):
        return {f"{kind}.weight": torch.ones(2, 2) for kind in kinds}

    old = layer("blocks.0.attn.query", "blocks.0.cross_attn.query")
    new = layer("layers.0.encoder_attn.q_proj", "layers.0.self_attn.q_proj")
    assert "named" not in {each.status for each in ptfile.match(old, new, by="names").tensors}


@pytest.mark.parametrize("line", [{}, {"name": "a", "shape": 3}, {"name": "a", "value": "x"}])
def test_a_wrong_line_of_the_example_is_an_error(line):
    with pytest.raises(ptfile.UsageError, match=r"needs|takes"):
        ptfile.convert(model(), "out.pt", map={"version": 2, "tensors": [], "example": [line]})


def test_the_zero_bias_of_an_unused_layer_may_be_trained():
    unused = {"pooler.weight": torch.randn(3, 6), "pooler.bias": torch.zeros(3)}
    learn(model(**unused))
    assert_converts(model(**{name: tensor + 1 for name, tensor in unused.items()}))
