"""A model's folder: its parts, its config and the side files beside its weights."""
