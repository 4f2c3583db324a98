"""Process-wide state: the clock, threads, signals, exit hooks, environment variables and resource limits."""
