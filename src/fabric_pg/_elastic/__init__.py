"""Who is in the job, and how the survivors of a failure agree on that.

Here a process is known by its id. That is the rank with which it was launched, plus a multiple of the number of
launched processes if it has been started again. A seat is a rank of the job at its full size.
"""
