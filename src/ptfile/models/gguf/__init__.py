"""Compares the config and the tokenizer that a GGUF file embeds with those of a model's folder."""
