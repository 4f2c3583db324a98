"""The public classes: their arguments, docstrings and pickles. The work is done in the layers below."""
