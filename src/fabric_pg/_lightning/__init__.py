"""The only code that knows Lightning's internals. It sees the job through the collective's `Runtime` alone."""
