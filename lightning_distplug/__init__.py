"""Many ranks give one device's answers, never hang on uneven data, and move data fast."""
