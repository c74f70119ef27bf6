"""Cut a global batch into pieces whose results do not depend on the rank that runs them."""
