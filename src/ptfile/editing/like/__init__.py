"""`like`: gives a template's tensors the values of a finished draft."""
