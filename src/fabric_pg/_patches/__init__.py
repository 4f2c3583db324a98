"""Everything that the package replaces in Lightning, torch and torchmetrics."""
