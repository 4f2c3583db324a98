"""Takes the calls that DDP, Lightning or the user make through `torch.distributed`, and treats them like our own."""
