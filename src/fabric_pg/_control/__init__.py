"""The control plane: the job's first failure, the store client, heartbeats, the watchdog and pending calls."""
