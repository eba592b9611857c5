"""A conversion that is learnt from one pair must convert another checkpoint as the script would."""

import json
import shlex

import numpy as np
import pytest
import torch

import ptfile
from ptfile.operations.match import sampling
from tests.support import run

WIDTH, HEADS, LAYERS = 32, 4, 3


def model(seed, is_fresh=False, width=WIDTH):
    """In a fresh one the norms are ones, and the biases zeros."""
    chance = torch.Generator().manual_seed(seed)

    def drawn(*shape, fresh=None):
        if is_fresh and fresh is not None:
            return torch.full(shape, float(fresh))
        return torch.randn(shape, generator=chance)

    tree = {"embed.weight": drawn(50, width), "stem.weight": drawn(6, 3, 3, 3)}
    for n in range(LAYERS):
        for name, rows in (("attn.qkv", 3 * width), ("attn.proj", width), ("mlp.up", 2 * width)):
            tree[f"blocks.{n}.{name}.weight"] = drawn(rows, width)
            tree[f"blocks.{n}.{name}.bias"] = drawn(rows, fresh=0)
        for norm in ("ln1", "ln2"):
            tree[f"blocks.{n}.{norm}.weight"] = drawn(width, fresh=1)
            tree[f"blocks.{n}.{norm}.bias"] = drawn(width, fresh=0)
    return tree | {"norm.weight": drawn(width, fresh=1), "steps": torch.tensor(seed + 5)}


def to_flax(tree):
    ported = {
        "wte/embedding": tree["embed.weight"],
        "stem/kernel": tree["stem.weight"].permute(2, 3, 1, 0),
        "ln_f/scale": tree["norm.weight"],
    }
    for n in range(LAYERS):
        old = {k.split(".", 2)[2]: v for k, v in tree.items() if k.startswith(f"blocks.{n}.")}
        parts = zip(
            "qkv", old["attn.qkv.weight"].chunk(3), old["attn.qkv.bias"].chunk(3), strict=True
        )
        for part, weight, bias in parts:
            ported[f"h_{n}/{part}/kernel"] = weight.T.reshape(len(weight), HEADS, -1)
            ported[f"h_{n}/{part}/bias"] = bias.reshape(HEADS, -1)
        for new, name in (("out", "attn.proj"), ("Dense_0", "mlp.up")):
            ported[f"h_{n}/{new}/kernel"] = old[f"{name}.weight"].T
            ported[f"h_{n}/{new}/bias"] = old[f"{name}.bias"]
        for at in range(2):
            ported[f"h_{n}/LayerNorm_{at}/scale"] = old[f"ln{at + 1}.weight"]
            ported[f"h_{n}/LayerNorm_{at}/bias"] = old[f"ln{at + 1}.bias"]
    return {name: value.half() for name, value in sorted(ported.items())}


def from_flax(tree):
    back = {}
    for n in range(LAYERS):
        kernels = [tree[f"h_{n}/{part}/kernel"].flatten(1).T for part in "qkv"]
        back[f"layer{n}.in_proj_weight"] = torch.cat(kernels).float()
        biases = [tree[f"h_{n}/{part}/bias"].flatten() for part in "qkv"]
        back[f"layer{n}.in_proj_bias"] = torch.cat(biases).float()
    return back


def scanned(tree):
    """Each kind of tensor is stacked over the layers."""
    kinds = [name.split(".", 2)[2] for name in tree if name.startswith("blocks.0.")]
    stacks = {k: [tree[f"blocks.{n}.{k}"].t() for n in range(LAYERS)] for k in kinds}
    return {f"scan.{kind}": torch.stack(layers).bfloat16() for kind, layers in stacks.items()}


def unscanned(tree):
    return {f"l.{n}.{name[5:]}": v[n].t() for name, v in tree.items() for n in range(LAYERS)}


def by_heads(tree):
    """q, k and v lie head by head, as in GPT-NeoX."""
    return {
        name.replace("qkv", part): value.unflatten(0, (HEADS, 3, -1))[:, at].flatten(0, 1)
        for name, value in tree.items()
        if "qkv" in name
        for at, part in enumerate("qkv")
    }


def heads_together(tree):
    def fused(name):
        parts = [tree[name.replace(".q.", f".{p}.")].unflatten(0, (HEADS, -1)) for p in "qkv"]
        return torch.stack(parts, 1).flatten(0, 2)

    return {name.replace(".q.", ".fused."): fused(name) for name in tree if ".q." in name}


def rotary(tree):
    """The rows of each head change places, as in llama.cpp; and the vocabulary is cut."""
    turned = {
        f"blk.{n}.attn_q": tree[f"blocks.{n}.attn.proj.weight"].unflatten(0, (HEADS, 2, -1))
        for n in range(LAYERS)
    }
    turned = {name: value.transpose(1, 2).flatten(0, 2) for name, value in turned.items()}
    return turned | {"tokens": tree["embed.weight"][:45], "output": tree["embed.weight"][:45]}


def reordered(tree):
    """Gates change places, as from torch's GRU to Keras's; and the rest has been in bfloat16."""
    gates = {f"gru_{n}": tree[f"blocks.{n}.attn.qkv.weight"].chunk(3) for n in range(LAYERS)}
    ported = {name: torch.cat([parts[1], parts[0], parts[2]]).T for name, parts in gates.items()}
    return ported | {"table": tree["embed.weight"].bfloat16().float()}


def grouped_queries(tree):
    sizes = [2 * WIDTH, WIDTH // 2, WIDTH // 2]
    return {
        f"{n + 1}.{part}": value.double()
        for n in range(LAYERS)
        for part, value in zip("qkv", tree[f"blocks.{n}.attn.qkv.weight"].split(sizes), strict=True)
    }


def experts(seed, is_fresh=False):
    chance = torch.Generator().manual_seed(seed)
    return {
        f"h.{n}.experts.{e}.{part}": torch.randn(6, 10, generator=chance)
        for n in range(2)
        for e in range(12)
        for part in ("gate", "up")
    }


def fused_experts(tree):
    def stack(n, part):
        return torch.stack([tree[f"h.{n}.experts.{e}.{part}"].T for e in range(12)])

    return {f"h.{n}.gate_up": torch.cat([stack(n, "gate"), stack(n, "up")], 2) for n in range(2)}


def experts_apart(tree):
    return {
        f"{name}.{e}.w{at}": half.T
        for name, value in tree.items()
        for e in range(12)
        for at, half in zip((1, 3), value[e].chunk(2, 1), strict=True)
    }


def after(first, make=model):
    return lambda *arguments: first(make(*arguments))


PORTS = {
    "to Flax": (model, to_flax, 13),
    "from Flax": (after(to_flax), from_flax, 2),
    "stacked": (model, scanned, 10),
    "unstacked": (after(scanned), unscanned, 10),
    "split by heads": (model, by_heads, 2),
    "joined by heads": (after(by_heads), heads_together, 2),
    "rotary": (model, rotary, 3),
    "reordered": (model, reordered, 2),
    "unequal parts": (model, grouped_queries, 1),
    "experts": (experts, fused_experts, 1),
    "experts apart": (after(fused_experts, experts), experts_apart, 2),
}


def store(tree, path):
    torch.save({name: value.contiguous().clone() for name, value in tree.items()}, path)


def assert_holds(path, expected):
    found = torch.load(path)
    assert sorted(found) == sorted(expected)
    for name, value in expected.items():
        assert found[name].dtype == value.dtype and torch.equal(found[name], value), name


@pytest.mark.parametrize("is_fresh", [False, True], ids=["trained", "fresh"])
@pytest.mark.parametrize("name", PORTS)
def test_a_learnt_map_converts_another_checkpoint(name, is_fresh, monkeypatch):
    make, port, most_rules = PORTS[name]
    if is_fresh:  # which also samples by single reads
        monkeypatch.setattr(sampling, "SMALL", 0)
    store(make(0, is_fresh), "a.pt"), store(port(make(0, is_fresh)), "b.pt")
    store(make(1), "tuned.pt")
    report = ptfile.match("a.pt", "b.pt", write="map.json")
    for origin in report.tensors:
        is_constant = len(port(make(0, is_fresh))[origin.name].unique()) == 1
        assert origin.status == ("ambiguous" if is_constant else "exact")
    assert len(report.rules) <= most_rules
    accepted = ("guess", "mismatch") if is_fresh else ()
    ptfile.convert("tuned.pt", "out.pt", map="map.json", accept=accepted)
    assert_holds("out.pt", port(make(1)))


def test_the_report_is_a_few_rules_and_ends_with_a_command_that_works():
    torch.save({"state_dict": model(0), "epoch": 3}, "-a.ckpt")
    halves = {
        f"h_{n}/{part}": value.half()
        for n in range(LAYERS)
        for part, value in zip("qkv", model(0)[f"blocks.{n}.attn.qkv.weight"].chunk(3), strict=True)
    }
    store(halves, "b.pt")
    arguments = ["--key-a", "state_dict", "--write", "my map.json", "--", "-a.ckpt", "b.pt"]
    lines = run("match", *arguments)[0].splitlines()
    rule = "blocks.{n}.attn.qkv.weight -> h_{n}/q, k, v: split on axis 0, float16 (3 times)"
    assert lines[0] == rule
    run(*shlex.split(lines[-1])[1:])
    assert_holds("converted.pt", halves)
    assert "exists" in run("match", *arguments, status=2)[1]


def test_the_map_gives_the_dtypes_of_b_from_a_source_that_has_others():
    ptfile.match(model(0), {f"m.{k}": v for k, v in model(0).items()}, write="map.json")
    ptfile.convert({k: v.bfloat16() for k, v in model(1).items()}, "out.pt", map="map.json")
    assert_holds("out.pt", {f"m.{k}": v.bfloat16().to(v.dtype) for k, v in model(1).items()})


def test_what_the_export_changed_is_unexplained_and_the_rest_is_still_mapped():
    old = model(0)
    new = {f"m.{name}": value.clone() for name, value in old.items()}
    new["m.stem.weight"] *= torch.linspace(0.9, 1.2, 6).reshape(6, 1, 1, 1)
    new["m.embed.weight"][17, 5] += 1
    swapped = new["m.blocks.1.attn.proj.weight"].view(-1)
    swapped[[500, 501]] = swapped[[501, 500]]
    new |= {"padding": torch.zeros(WIDTH), "noise": torch.randn(WIDTH, WIDTH)}
    store(old, "a.pt"), store(new, "b.pt")
    shown = run("match", "a.pt", "b.pt", "--write", "map.json", status=1)[0]
    report = json.loads(run("match", "a.pt", "b.pt", "--json", status=1)[0])
    lost = {t["name"]: t for t in report["tensors"] if t["status"] == "unexplained"}
    near = ["embed.weight", "stem.weight", "blocks.1.attn.proj.weight"]
    assert list(lost) == [*(f"m.{name}" for name in near), "padding", "noise"]
    for name in near:
        error = (new[f"m.{name}"] - old[name]).norm() / new[f"m.{name}"].norm()
        assert lost[f"m.{name}"]["sources"] == [name] and f"nearest is '{name}'" in shown
        assert lost[f"m.{name}"]["error"] == pytest.approx(error.item(), rel=1e-4)
    assert not lost["noise"]["sources"]
    assert (
        "'m.stem.weight'"
        in run("convert", "a.pt", "out.pt", "--map", "map.json", "--accept", "incomplete")[1]
    )
    assert_holds("out.pt", {name: value for name, value in new.items() if name not in lost})


def test_equal_tensors_that_nothing_tells_apart_are_said_to_be_ambiguous():
    weight, ones = torch.randn(4, 4), torch.ones(4)
    old = {"x.fc": weight, "x.first.weight": ones.clone(), "x.second.weight": ones.clone()}
    new = {"y.after.weight": ones.clone(), "y.before.weight": ones.clone(), "y.fc": weight}
    report = ptfile.match(old, new, write="map.json")
    with pytest.raises(ptfile.UnsupportedError, match=r"only guesses where 'y.after.weight'"):
        ptfile.convert(old, "out.pt", map="map.json")
    ptfile.convert(old, "out.pt", map="map.json", accept="guess")
    assert [t.status for t in report.tensors] == ["ambiguous", "ambiguous", "exact"]
    assert {*report.tensors[0].sources, *report.tensors[0].rivals} == set(old) - {"x.fc"}


def test_layers_that_are_copies_of_one_another_are_told_apart_by_their_numbers():
    def layers(count, is_copied):
        drawn = torch.randn(count, 6, 4)
        return {f"enc.{n}.w": drawn[0 if is_copied else n].clone() for n in range(count)}

    def port(tree):
        return {f"layer_{name.split('.')[1]}/k": value.T for name, value in sorted(tree.items())}

    first, tuned = layers(60, True), layers(60, False)
    assert len(ptfile.match(first, port(first), write="map.json").rules) == 1
    ptfile.convert(tuned, "out.pt", map="map.json", accept="guess")
    assert_holds("out.pt", port(tuned))


def test_a_pattern_that_would_take_more_layers_than_b_has_is_spelt_out():
    def port(tree):
        return {f"l{n}": tree[f"blocks.{n}.mlp.up.weight"] for n in (0, 2)}

    ptfile.match(model(0), port(model(0)), write="map.json")
    ptfile.convert(model(1), "out.pt", map="map.json")
    assert_holds("out.pt", port(model(1)))


def test_a_quantized_b_is_paired_by_closeness():
    old = {name: torch.randn(40, 24) for name in "abc"}
    new = {
        name.upper(): torch.quantize_per_tensor(value.T.contiguous(), 0.04, 0, torch.qint8)
        for name, value in old.items()
    }
    store(new, "b.pt")
    report = ptfile.match(old, "b.pt", write="map.json")
    ptfile.convert(old, "out.pt", map="map.json")
    assert_holds("out.pt", {name.upper(): value.T for name, value in old.items()})
    assert not ptfile.match({k: v * 1.05 for k, v in old.items()}, "b.pt").rules
    assert [(t.status, t.sources) for t in report.tensors] == [("lossy", (n,)) for n in "abc"]
    assert all(0.005 < rule.error < 0.02 and "transposed" in rule.how for rule in report.rules)


def test_tensors_of_every_kind_match_their_copies():
    old = {
        "sparse": torch.eye(3).to_sparse(),
        "complex": torch.randn(4, 3, dtype=torch.complex64),
        "mask": torch.rand(5, 5) > 0.5,
        "empty": torch.zeros(0, 3),
        "nan": torch.tensor([1, float("nan"), float("inf")]),
        "count": torch.tensor(2**60 + 1),
    }
    torch.save(old, "a.pt")
    torch.save({f"x.{k}": v for k, v in old.items()} | {"x.count": old["count"] + 1}, "b.pt")
    assert ptfile.match("a.pt", "b.pt").unexplained == ("x.count",)


def test_by_names_finds_prefixes_wrappers_and_renames_and_puts_mismatches_first():
    def spelt(name):
        name = name.replace("attn.", "_checkpoint_wrapped_module.attn.").replace("ln", "norm")
        return "model._orig_mod." + name.replace("norm.weight", "norm.gamma")

    store({spelt(name): value for name, value in model(0).items()}, "a.pt")
    fresh = {f"net.{name}": value.to("meta") for name, value in model(1).items()}
    assert ptfile.match("a.pt", fresh, by="names", write="map.json").ok
    ptfile.convert("a.pt", "out.pt", map="map.json")
    assert_holds("out.pt", {f"net.{name}": value for name, value in model(0).items()})
    with pytest.raises(ptfile.UsageError, match="by="):
        ptfile.match("a.pt", fresh)

    torch.save(fresh | {"net.embed.weight": torch.empty(60, WIDTH, device="meta")}, "b.pt")
    lines = run("match", "a.pt", "b.pt", "--by", "names", status=1)[0].splitlines()
    assert "net.embed.weight [60, 32]: A's 'model._orig_mod.embed.weight' is [50, 32]" in lines[1]
    assert len(lines) < 14


def test_by_names_takes_no_head_of_another_task_for_a_missing_one():
    body = {f"encoder.{n}.dense.weight": np.ones((4, 4)) for n in range(3)}
    old = {f"bert.{k}": v for k, v in body.items()} | {"cls.dense.weight": np.ones((4, 4))}
    report = ptfile.match(old, body | {"pooler.dense.weight": np.ones((4, 4))}, by="names")
    assert (report.unexplained, report.unused) == (("pooler.dense.weight",), ("cls.dense.weight",))
    assert str(report.rules[0]).startswith("bert.encoder.{n}.dense.weight -> encoder.{n}.")


def statuses(old, new, **options):
    return {t.name: (t.status, *t.sources) for t in ptfile.match(old, new, **options).tensors}


def test_a_shared_word_does_not_decide_between_two_norms():
    norms = {"input_layernorm": "attention_norm", "post_attention_layernorm": "ffn_norm"}
    weight = torch.randn(4, 3)
    old = {f"l.0.{name}.weight": torch.ones(4) for name in norms} | {"l.0.up": weight}
    new = {f"b.0.{name}.weight": torch.ones(4) for name in norms.values()} | {"b.0.w1": weight}
    found = statuses(old, new)
    for source, name in norms.items():
        assert found[f"b.0.{name}.weight"] == ("ambiguous", f"l.0.{source}.weight")
    assert statuses(old, new, by="names")["b.0.ffn_norm.weight"] == ("unexplained",)


def test_equal_parts_of_a_join_are_guessed_to_follow_its_sibling():
    old = {f"attn.{part}.weight": torch.randn(4, 4) for part in "qkv"}
    old |= {f"attn.{part}.bias": torch.zeros(4) for part in "kov"} | {"attn.q.bias": torch.randn(4)}
    new = {
        f"in_proj.{role}": torch.cat([old[f"attn.{part}.{role}"] for part in "qkv"])
        for role in ("bias", "weight")
    }
    assert statuses(old, new)["in_proj.bias"] == ("ambiguous", *(f"attn.{p}.bias" for p in "qkv"))
    copies = {f"e.{n}": old["attn.q.weight"].clone() for n in range(12)}
    assert statuses(copies, {"all": torch.stack(list(copies.values()))})["all"][1:] == tuple(copies)


def test_a_tensor_that_fits_in_several_orders_lies_as_its_fellows_do_or_is_ambiguous():
    def tree(first, square):
        return {
            "a.conv": first,
            "b.conv": torch.randn(6, 4, 3, 3),
            "fc.0": square,
            "fc.1": torch.randn(5, 5),
        }

    def port(tree):
        return {f"x.{k}": v.permute(2, 3, 1, 0) if v.ndim == 4 else v.T for k, v in tree.items()}

    fresh, tuned = (
        tree(torch.zeros(4, 4, 3, 3), torch.eye(5)),
        tree(torch.randn(4, 4, 3, 3), torch.randn(5, 5)),
    )
    ptfile.match(fresh, port(fresh), write="map.json")
    ptfile.convert(tuned, "out.pt", map="map.json", accept="guess")
    assert_holds("out.pt", port(tuned))
    assert statuses({"fc": torch.eye(5)}, {"kernel": torch.eye(5)})["kernel"][0] == "ambiguous"


def test_an_exports_own_constants_are_not_taken_from_a():
    old = {"bn.num_batches_tracked": torch.tensor(0), "bn.running_mean": torch.zeros(4)}
    new = {"zero": torch.tensor(0.0), "pads": torch.zeros(2, 2).long(), "axis": torch.tensor(0)}
    assert [each[0] for each in statuses(old, new).values()] == [*["unexplained"] * 2, "ambiguous"]


def test_a_source_may_be_used_again_and_masks_need_no_names():
    old = {f"m{n}": torch.randperm(64) < 32 for n in range(40)} | {"e": torch.randn(9, 4)}
    new = {f"{n * 7 % 40}": old[f"m{n}"] for n in range(40)}
    new |= {"all": old["e"], "some": old["e"][:5], "twice": old["e"].repeat(2, 1)}
    ptfile.match(old, new, write="map.json")
    ptfile.convert(old, "out.pt", map="map.json")
    assert_holds("out.pt", new)


def test_by_names_renumbers_a_list_and_guesses_at_no_twin_or_kind():
    def layers(prefix, numbers):
        return {f"{prefix}enc.{n}.w": torch.ones(2, 2) for n in numbers}

    found = statuses(layers("m.", range(4)), layers("", range(1, 5)), by="names")
    assert list(found.values()) == [("named", f"m.enc.{n}.w") for n in range(4)]
    twins = layers("model.", range(2)) | layers("ema.", range(2))
    assert not ptfile.match(twins, layers("", range(2)), by="names").rules
    assert (
        statuses({"w": torch.eye(2).to_sparse()}, {"w": torch.eye(2)}, by="names")["w"][0]
        == "mismatched"
    )
    tied = dict.fromkeys(("embed", "head"), torch.ones(3, 2))
    assert statuses({"embed": torch.ones(3, 2)}, tied, by="names")["head"] == ("named", "embed")


def test_a_map_never_replaces_a_source():
    store(model(0), "a.pt")
    assert "names a source" in run("match", "a.pt", "a.pt", "--write=a.pt", "--force", status=2)[1]


def test_zero_biases_are_cut_and_shuffled_as_their_own_weights_are():
    def port(tree):
        parts = {r: tree[f"in_proj_{r}"].chunk(3) for r in ("bias", "weight")}
        cut = {f"at.{p}_{r}": parts[r]["qkv".index(p)] for p in "kqv" for r in parts}
        turned = {f"o.{r}": tree[f"out_proj.{r}"].unflatten(0, (2, 2, 4)) for r in parts}
        return cut | {name: value.transpose(1, 2).flatten(0, 2) for name, value in turned.items()}

    fresh = torch.nn.MultiheadAttention(16, 2).state_dict()
    tuned = {name: torch.randn_like(value) for name, value in fresh.items()}
    ptfile.match(fresh, port(fresh), write="map.json")
    with pytest.raises(
        ptfile.UnsupportedError, match=r"only guesses where 'at.k_bias', .* 'o.bias'"
    ):
        ptfile.convert(tuned, "out.pt", map="map.json")
    ptfile.convert(tuned, "out.pt", map="map.json", accept="guess")
    assert_holds("out.pt", port(tuned))


def test_by_names_doubts_a_layer_of_another_name_and_takes_no_other_role():
    old = {"fc.weight": torch.ones(2, 3), "conv.weight_v": torch.ones(4)}
    old |= {
        f"cls.{n}.weight": torch.ones(5) for n in ("original_module", "modules_to_save.default")
    }
    new = {
        "head.weight": torch.ones(2, 3),
        "conv.weight": torch.ones(4),
        "cls.weight": torch.ones(5),
    }
    assert list(statuses(old, new, by="names").values()) == [
        ("ambiguous", "fc.weight"),
        ("unexplained",),
        ("named", "cls.modules_to_save.default.weight"),
    ]


@pytest.mark.parametrize("is_stacked", [False, True])
def test_a_fresh_encoder_whose_layers_are_copies_gives_the_right_guesses(is_stacked):
    def port(tree):
        if is_stacked:
            kinds = [name[9:] for name in tree if name.startswith("layers.0.")]
            return {
                k: torch.stack([tree[f"layers.{n}.{k}"] for n in range(3)]) for k in sorted(kinds)
            }
        fused = [name for name in tree if "in_proj" in name]
        parts = {
            name.replace("in_proj_", f"{part}_proj."): value
            for name in fused
            for part, value in zip("qkv", tree[name].chunk(3), strict=True)
        }
        return dict(sorted((parts | {k: v for k, v in tree.items() if k not in fused}).items()))

    layer = torch.nn.TransformerEncoderLayer(16, 2, 24, batch_first=True)
    fresh = torch.nn.TransformerEncoder(layer, 3).state_dict()
    tuned = {name: torch.randn_like(value) for name, value in fresh.items()}
    ptfile.match(fresh, port(fresh), write="map.json")
    ptfile.convert(tuned, "out.pt", map="map.json", accept="guess")
    assert_holds("out.pt", port(tuned))


def test_the_map_is_written_to_a_store():
    fsspec = pytest.importorskip("fsspec")
    a, b = {"w": np.arange(40.0)}, {"v": np.arange(40.0)}
    ptfile.match(a, b, write="map.json")
    ptfile.match(a, b, write="memory://matched/map.json", force=True)
    with open("map.json", "rb") as local:
        assert fsspec.filesystem("memory").cat("matched/map.json") == local.read()
