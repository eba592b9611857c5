"""GGUF templates. The oracle is the file that the gguf package writes of the new weights."""

import json
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
from transformers import LlamaConfig
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

import ptfile
from ptfile.formats.foreign.gguf.quantizing import ROUNDED_TYPES
from tests.support import files_here

TYPES = gguf.GGMLQuantizationType
TOKENS = ["<s>", "</s>", "a", "b", "ab"]
EMBEDDED = {
    "tokenizer.ggml.tokens": [*TOKENS, "[PAD5]"],
    "tokenizer.ggml.merges": ["a b"],
    "tokenizer.ggml.eos_token_id": 1,
    "tokenizer.ggml.add_bos_token": False,
    "tokenizer.chat_template": "old",
    "llama.rope.freq_base": 1e4,
    "llama.attention.head_count": 4,
    "llama.attention.layer_norm_rms_epsilon": 1e-5,
}


def make_weights(seed):
    random = np.random.default_rng(seed)
    shapes = {"norm": (7,), "up": (3, 512), "experts": (2, 3, 256)}
    return {name: random.standard_normal(shape, "f4") for name, shape in shapes.items()}


def write(path, weights, kind="Q8_0", metadata=(), **options):
    writer = gguf.GGUFWriter(path, "llama", **options)
    for key, value in dict(metadata).items():
        if key == "general.alignment":
            writer.add_custom_alignment(value)
        else:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, array in weights.items():
        if array.ndim > 1:
            blocks = array if array.dtype == "u1" else gguf.quantize(array, TYPES[kind])
            writer.add_tensor(name, blocks, raw_dtype=TYPES[kind])
        else:
            writer.add_tensor(name, array)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return Path(path)


def write_source(tokens=TOKENS, merges=(("a", "b"),), settings=(), **config):
    ptfile.save(make_weights(1), "model/")
    added = [{"id": number, "content": text} for number, text in enumerate(tokens[:2])]
    model = {"vocab": {text: number for number, text in enumerate(tokens)}, "merges": merges}
    files = {
        "config.json": {"model_type": "llama", "rope_theta": 1e4, "rms_norm_eps": 1e-5, **config},
        "tokenizer.json": {"added_tokens": added, "model": model},
        "tokenizer_config.json": {"eos_token": "</s>", "chat_template": "old", **dict(settings)},
    }
    for name, document in files.items():
        Path("model", name).write_text(json.dumps(document))
    return "model"


def refuse(match, source, target="new.gguf", like="old.gguf"):
    before = files_here()
    with pytest.raises(ptfile.Error, match=match):
        ptfile.convert(source, target, like=like)
    assert files_here() == before


def assert_ported(source, expected):
    ptfile.convert(source, "new.gguf", like="old.gguf")
    assert Path("new.gguf").read_bytes() == expected.read_bytes()


@pytest.mark.parametrize("kind", ["F32", "F16", "BF16", *ROUNDED_TYPES])
def test_each_type_has_the_bytes_of_the_gguf_package(kind):
    write("old.gguf", make_weights(0), kind)
    assert_ported(make_weights(1), write("expected.gguf", make_weights(1), kind))


def test_every_type_that_the_package_can_quantize_is_encoded():
    classes = gguf.quants._type_traits.items()
    able = {kind.name for kind, each in classes if "quantize_blocks" in vars(each)}
    assert able == {"BF16", *ROUNDED_TYPES}


def test_a_large_transposed_source_is_quantized_along_the_templates_rows():
    values = torch.randn(1024, 2100, generator=torch.Generator().manual_seed(0)).T
    torch.save({"w": values}, "model.pt")
    write("old.gguf", {"w": np.zeros(values.shape, "f4")})
    assert_ported("model.pt", write("expected.gguf", {"w": values.contiguous().numpy()}))


def test_a_big_endian_template_gets_big_endian_scales():
    write("old.gguf", make_weights(0), endianess=gguf.GGUFEndian.BIG)
    ptfile.convert(make_weights(1), "new.gguf", like="old.gguf")
    expected = write("expected.gguf", make_weights(1))
    np.testing.assert_equal(ptfile.load("new.gguf"), ptfile.load(expected))


def make_k_quant():
    """Give Q4_K blocks, their values, and an original that lies anywhere within half a step."""
    random = np.random.default_rng(0)
    blocks = random.integers(0, 256, (8, 144), "u1")
    blocks[:, :4] = np.array([2**-10, 2**-8], "f2").view("u1")
    blocks[:, 4:16] = 0x11  # the sub-blocks' scales become 17 four times, and then 1
    decoded, steps = gguf.dequantize(blocks, TYPES.Q4_K), np.repeat([17, 1], 128) * 2**-10
    return blocks, decoded, (decoded + steps * random.uniform(-0.5, 0.5, (8, 256))).astype("f4")


@pytest.mark.parametrize("form", ["decoded", "original"])
def test_an_unchanged_k_quant_keeps_its_bytes(form):
    blocks, decoded, original = make_k_quant()
    write("old.gguf", {"up": blocks, "norm": np.ones(4, "f4")}, "Q4_K")
    norm = np.arange(4, dtype="f4")
    expected = write("expected.gguf", {"up": blocks, "norm": norm}, "Q4_K")
    assert_ported({"up": decoded if form == "decoded" else original, "norm": norm}, expected)


@pytest.mark.parametrize("change", ["small, of the decoded", "small, of the original", "one value"])
def test_a_changed_k_quant_is_refused_with_the_way_on(change):
    blocks, decoded, original = make_k_quant()
    write("old.gguf", {"up": blocks}, "Q4_K")
    values = decoded if "decoded" in change else original
    if change == "one value":
        values[3, 5] += 0.1
    else:
        values += 1e-4
    refuse("'up'.* Q4_K.* F16 template.* llama-quantize", {"up": values})


@pytest.mark.parametrize("small_first_shard", [False, True])
def test_a_split_template_gives_the_same_parts(small_first_shard):
    split = {"split_max_tensors": 2, "small_first_shard": small_first_shard}
    write("old.gguf", make_weights(0), metadata={"general.uuid": "1"}, **split)
    write("expected.gguf", make_weights(1), **split)
    ending = f"-of-0000{2 + small_first_shard}.gguf"
    refuse(f"name the target 'new-00001{ending}", make_weights(1), like=f"old-00001{ending}")
    ptfile.convert(make_weights(1), f"new-00001{ending}", like=f"old-00002{ending}")
    new, expected = (sorted(Path().glob(f"{stem}-*")) for stem in ("new", "expected"))
    assert [file.read_bytes() for file in new] == [file.read_bytes() for file in expected]


def test_what_describes_the_old_weights_is_left_out():
    kept = {"general.alignment": 64, "general.name": "tiny", "general.base_model.0.uuid": "2"}
    stale = ["general.uuid", "general.source.uuid", "general.hash.sha256", "quantize.imatrix.file"]
    write("old.gguf", make_weights(0), metadata=dict.fromkeys(stale, "1") | kept)
    assert_ported(make_weights(1), write("expected.gguf", make_weights(1), metadata=kept))


def test_a_source_with_the_same_tokenizer_and_config_is_ported():
    write("old.gguf", make_weights(0), metadata=EMBEDDED)
    source = write_source(num_attention_heads=4, eos_token_id=0, settings={"pad_token": "</s>"})
    assert_ported(source, write("expected.gguf", make_weights(1), metadata=EMBEDDED))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"tokens": [*TOKENS, "<tool>"]}, "differ in 1 token: '<tool>'"),
        ({"tokens": [*TOKENS, "[PAD5]", "<tool>"]}, "differ in 1 token: '<tool>'"),
        ({"tokens": TOKENS[:-1]}, "differ in 1 token: 'ab'"),
        ({"tokens": ["<s>", "</s>", "b", "a", "ab"]}, "differ in 2 tokens"),
        ({"merges": ["b a"]}, "other merges"),
        ({"settings": {"eos_token": "<s>"}}, "eos token is '<s>'"),
        ({"settings": {"add_bos_token": True}}, "begins a text with its bos"),
        ({"rope_theta": 5e5}, "'rope_theta' is 500000"),
        ({"rope_parameters": {"rope_theta": 5e5}}, "'rope_theta' is 500000"),
        ({"text_config": {"num_attention_heads": 8}}, "'num_attention_heads' is 8"),
        ({"rms_norm_eps": 1e-6}, "'rms_norm_eps'"),
        ({"rope_scaling": {"type": "yarn", "factor": 4}}, 'rope scaling is "yarn"'),
    ],
)
def test_a_source_that_disagrees_with_what_the_template_embeds_is_refused(change, cause):
    write("old.gguf", make_weights(0), metadata=EMBEDDED)
    refuse(cause, write_source(**change))
    assert ptfile.convert("model", "new.gguf", like="old.gguf", accept="mismatch").format == "gguf"


def test_a_gguf_source_is_compared_by_its_own_metadata():
    write("old.gguf", make_weights(0), metadata=EMBEDDED)
    for key, value in {"llama.rope.freq_base": 5e5, "tokenizer.ggml.tokens": TOKENS}.items():
        refuse(key, write("model.gguf", make_weights(1), "F32", EMBEDDED | {key: value}))
    source = write("model.gguf", make_weights(1), "F32", EMBEDDED)
    assert_ported(source, write("expected.gguf", make_weights(1), metadata=EMBEDDED))


def test_the_converters_spellings_of_tokens_are_no_disagreement():
    written = ["<s>", "</s>", "▁a", "b", "[PAD4]"]
    metadata = {"tokenizer.ggml.model": "bert", "tokenizer.ggml.tokens": written}
    write("old.gguf", make_weights(0), metadata=metadata)
    source = write_source(
        ["<s>", "</s>", "a", "##b", "<extra_id_0>"], settings={"chat_template": None}
    )
    assert_ported(source, write("expected.gguf", make_weights(1), metadata=metadata))


def test_a_sentencepiece_model_is_compared_too():
    def write_pieces(texts):
        pieces = (bytes([10, len(text)]) + text for text in map(str.encode, texts))
        Path("model/tokenizer.model").write_bytes(b"".join(bytes([10, len(p)]) + p for p in pieces))

    write("old.gguf", make_weights(0), metadata={"tokenizer.ggml.tokens": ["<0x0A>", "▁a", "  "]})
    Path(write_source(), "tokenizer.json").unlink()
    Path("model/added_tokens.json").write_text(json.dumps({"▁▁": 2}))
    write_pieces(["<0x0A>", "▁b", "<unused>"])
    refuse("differ in 1 token: '▁b'", "model")
    write_pieces(["<0x0A>", "▁a", "<unused>"])
    ptfile.convert("model", "new.gguf", like="old.gguf")


def test_the_sources_chat_template_replaces_the_templates():
    write("old.gguf", make_weights(0), metadata=EMBEDDED)
    Path(write_source(), "chat_template.jinja").write_text("{{ é }}" * 9, encoding="utf-8")
    metadata = {key: value for key, value in EMBEDDED.items() if "chat" not in key}
    metadata["tokenizer.chat_template"] = "{{ é }}" * 9
    assert_ported("model", write("expected.gguf", make_weights(1), metadata=metadata))


def test_rope_frequencies_are_kept_if_the_config_gives_them():
    rope = {"rope_type": "llama3", "rope_theta": 5e5, "original_max_position_embeddings": 8192}
    rope |= {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    config = LlamaConfig(head_dim=64, max_position_embeddings=1 << 17, rope_parameters=dict(rope))
    factors = 5e5 ** -(np.arange(0, 64, 2) / 64) / LlamaRotaryEmbedding(config).inv_freq.numpy()
    computed = {"rope_freqs.weight": factors.astype("f4")}
    write("old.gguf", make_weights(0) | computed)
    source = write_source(head_dim=64, rope_parameters=rope)
    assert ptfile.match(source, write("expected.gguf", make_weights(1) | computed)).ok
    assert_ported(source, Path("expected.gguf"))
    config = {"model_type": "llama", "head_dim": 64}
    for scaling in (rope | {"factor": 32.0}, None):
        Path("model/config.json").write_text(json.dumps(config | {"rope_parameters": scaling}))
        refuse("rope_freqs.weight", source, "other.gguf")


def test_a_header_is_edited_whatever_its_padding():
    expected = write("expected.gguf", make_weights(1)).read_bytes()
    for length in range(1, 33):
        write("old.gguf", make_weights(0), metadata={"general.uuid": "1" * length})
        ptfile.convert(make_weights(1), "new.gguf", like="old.gguf", force=True)
        assert Path("new.gguf").read_bytes() == expected


@pytest.mark.parametrize("kind", ["F32", "BF16", "Q8_0"])
def test_a_map_that_was_learnt_in_f16_rounds_once_for_another_template(kind):
    def split(weights):
        return {"a": weights["up"], "b": weights["experts"][0], "c": weights["experts"][1]}

    old, new = ({name: make_weights(seed)[name] for name in ("up", "experts")} for seed in (0, 1))
    assert ptfile.match(split(old), write("f16.gguf", old, "F16"), write="map.json").ok
    ptfile.convert(split(new), "new.gguf", map="map.json", like=write("old.gguf", old, kind))
    assert Path("new.gguf").read_bytes() == write("expected.gguf", new, kind).read_bytes()
