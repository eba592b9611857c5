"""Bytes at an offset, wherever they lie, and atomic output."""
