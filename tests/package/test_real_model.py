"""sentence-transformers/all-MiniLM-L6-v2 and distilbert/distilgpt2, fetched from the Hugging Face hub."""

import hashlib
import json
import subprocess
import sys

import numpy as np
import pytest
import torch

import ptfile
from tests.support import ROOT, python

NAME = "sentence-transformers/all-MiniLM-L6-v2"
TOKENS = torch.tensor([[101, 7592, 2088, 2003, 2307, 102]])
WITHOUT_TORCH = "import sys; sys.modules['torch'] = None\n"


@pytest.fixture(scope="module")
def model():
    from transformers import AutoModel

    try:
        return AutoModel.from_pretrained(NAME).eval()
    except OSError as error:
        pytest.skip(f"the hub cannot be reached: {error}")


@pytest.mark.parametrize("as_zip", [True, False])
def test_its_weights_load_bit_for_bit_without_torch(model, as_zip):
    torch.save(model.state_dict(), "model.pt", _use_new_zipfile_serialization=as_zip)
    code = """import hashlib, json, ptfile
print(json.dumps({n: hashlib.sha256(a).hexdigest() for n, a in ptfile.load("model.pt").items()}))"""
    expected = {n: hashlib.sha256(t.numpy()).hexdigest() for n, t in model.state_dict().items()}
    assert json.loads(python(WITHOUT_TORCH + code)) == expected


def test_its_training_checkpoint_becomes_shards_that_transformers_loads(model):
    state = {f"module.{name}": tensor for name, tensor in model.state_dict().items()}
    optimizer = torch.optim.AdamW(model.parameters())
    torch.save(
        {"model": state, "optimizer": optimizer.state_dict(), "step": np.int64(9)}, "last.ckpt"
    )
    model.config.save_pretrained("hub")
    options = ["--key", "model", "--strip-prefix", "module.", "--max-shard-size", "30MB"]
    subprocess.run(
        [sys.executable, "-m", "ptfile", "convert", "last.ckpt", "hub", *options], check=True
    )
    assert ptfile.open("hub").format == "huggingface"
    again = type(model).from_pretrained("hub").eval()
    assert torch.equal(again(TOKENS).last_hidden_state, model(TOKENS).last_hidden_state)


def test_the_jax_example_gives_torchs_output_without_torch(model):
    torch.save(model.state_dict(), "model.pt")
    with torch.no_grad():
        states = model(TOKENS, output_hidden_states=True).hidden_states
    torch.save({"input": states[0], "output": states[1]}, "check.pt")
    code = (
        "import runpy; sys.argv[:] = sys.argv[1:]; runpy.run_path(sys.argv[0], run_name='__main__')"
    )
    shown = python(WITHOUT_TORCH + code, ROOT / "examples" / "jax_layer.py", "model.pt", "check.pt")
    assert float(shown.split()[-1]) < 1e-4


@pytest.mark.filterwarnings("ignore")
def test_an_adapter_trained_on_distilgpt2_is_folded_and_published_in_bfloat16():
    from huggingface_hub import snapshot_download
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM, AutoTokenizer

    files = ["config.json", "model.safetensors", "tokenizer*.json", "vocab.json", "merges.txt"]
    try:
        base = snapshot_download("distilbert/distilgpt2", allow_patterns=files)
    except OSError as error:
        pytest.skip(f"the hub cannot be reached: {error}")
    tokens = AutoTokenizer.from_pretrained(base)("Weights are just numbers.", return_tensors="pt")
    plain = AutoModelForCausalLM.from_pretrained(base)
    before = plain(**tokens).logits
    tuned = get_peft_model(plain, LoraConfig(r=4, target_modules=["c_attn", "c_proj"]))
    optimizer = torch.optim.AdamW([p for p in tuned.parameters() if p.requires_grad], 3e-3)
    for _ in range(3):
        optimizer.zero_grad()
        tuned(**tokens, labels=tokens.input_ids).loss.backward()
        optimizer.step()
    tuned.save_pretrained("adapter", save_embedding_layers=False)
    options = ["--lora", "adapter", "--dtype", "bfloat16"]
    subprocess.run([sys.executable, "-m", "ptfile", "convert", base, "out/", *options], check=True)

    assert AutoModelForCausalLM.from_pretrained("out").dtype == torch.bfloat16
    published = AutoModelForCausalLM.from_pretrained("out", dtype=torch.float32)
    found = published(
        **AutoTokenizer.from_pretrained("out")("Weights are just numbers.", return_tensors="pt")
    ).logits
    expected = tuned.merge_and_unload().bfloat16().float().eval()(**tokens).logits
    assert (found - expected).abs().max() < 0.01 < 1 < (before - expected).abs().max()
