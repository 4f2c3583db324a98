"""Point-to-point messages, and the connections that all groups of a job share."""
