"""The Gloo transport, for CPU tensors between hosts and for point-to-point calls."""
