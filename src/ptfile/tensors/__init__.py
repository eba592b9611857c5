"""The tensor kinds. Each reads a box of its values through one method, `_read`."""
