"""Runs the first encoder layer of all-MiniLM-L6-v2 in JAX, from a .pt file, without torch.

    python examples/jax_layer.py model.pt check.pt

Someone with torch makes the two files:

    model = transformers.AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    states = model(torch.tensor([[101, 7592, 2088, 102]]), output_hidden_states=True).hidden_states
    torch.save(model.state_dict(), "model.pt")
    torch.save({"input": states[0], "output": states[1]}, "check.pt")
"""

import sys

import jax
import jax.numpy as jnp

import ptfile

HEADS = 12


def encoder_layer(weights, x):
    def linear(name, x):
        return x @ weights[f"{name}.weight"].T + weights[f"{name}.bias"]

    def add_and_norm(name, x, residual):
        normal = jax.nn.standardize(linear(f"{name}.dense", x) + residual, epsilon=1e-12)
        return normal * weights[f"{name}.LayerNorm.weight"] + weights[f"{name}.LayerNorm.bias"]

    query, key, value = (
        linear(f"attention.self.{name}", x).reshape(*x.shape[:2], HEADS, -1)
        for name in ("query", "key", "value")
    )
    attended = jax.nn.dot_product_attention(query, key, value).reshape(x.shape)
    x = add_and_norm("attention.output", attended, x)
    return add_and_norm(
        "output", jax.nn.gelu(linear("intermediate.dense", x), approximate=False), x
    )


if __name__ == "__main__":
    weights = ptfile.load(sys.argv[1], key="encoder.layer.0", framework="jax")  # reads only these
    check = ptfile.load(sys.argv[2], framework="jax")
    difference = jnp.abs(encoder_layer(weights, check["input"]) - check["output"]).max()
    print(f"largest difference from torch: {difference:.1e}")
