"""Walking a checkpoint's tree: what a node holds, the names of tensors, plain forms."""
