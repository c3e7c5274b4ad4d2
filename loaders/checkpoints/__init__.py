"""A source's tensors, checked against its architecture and read as weights."""
