"""All that knows the private parts of `torch.distributed`: its backends, its process-wide tables, and how to abort."""
