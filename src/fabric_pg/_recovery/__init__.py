"""Going on after a failure, in the same processes.

Here a process is known by its id, which is its rank in the first generation.
"""
