"""Reading and writing pickles without importing or calling anything. It knows nothing of torch."""
