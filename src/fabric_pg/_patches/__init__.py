"""Everything that the package replaces in Lightning, torch and torchmetrics, and the only code that may do so."""
