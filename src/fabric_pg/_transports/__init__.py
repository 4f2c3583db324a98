"""Moving bytes between the members of a group. Nothing here knows about names, jobs or Lightning."""
