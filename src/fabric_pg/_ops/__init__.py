"""From a call's arguments to a `Plan`, which the group's `Communicator` then runs."""
