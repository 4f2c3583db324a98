"""The life of a job: the `Runtime` state machine, and the generations of groups and threads that it opens."""
