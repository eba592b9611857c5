"""Writes a template's own bytes, with its tensors' ranges replaced."""
