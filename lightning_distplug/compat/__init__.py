"""All private API of Lightning, torch and torchmetrics, and the patch registry. See `tests/contracts`."""
