"""The only code that knows torchmetrics' internals."""
