"""What a running job shows of itself: stragglers, diverged replicas, the first NaN, its status, a failure's record."""
