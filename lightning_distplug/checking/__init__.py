"""`check`: run a module on one device and on many, and compare the numbers."""
