"""Who is in the job, and how the survivors of a failure agree on that.

Here a process is known by its id, which is its rank in the first generation.
"""
