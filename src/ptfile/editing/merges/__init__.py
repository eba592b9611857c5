"""The edit behind `merge`."""
