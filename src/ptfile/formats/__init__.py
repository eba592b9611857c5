"""Detection, and a reader and writer for each format."""
