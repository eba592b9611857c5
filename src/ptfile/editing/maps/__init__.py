"""Maps: files that say how each output tensor is made from a source's."""
