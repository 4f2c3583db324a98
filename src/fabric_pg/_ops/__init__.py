"""One path for every operation: validate it, describe it as a `Plan`, and let the group's `Channel` run it."""
