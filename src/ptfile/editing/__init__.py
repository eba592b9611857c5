"""The edits of `convert`, `merge`, `load` and `save`: a draft in, a draft out. Nothing is written."""
