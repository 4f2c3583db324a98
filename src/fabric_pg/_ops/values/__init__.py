"""The operations that return new values. Each makes one or a few calls of the in-place kind."""
