"""Training on uneven data, and training that gives one device's weights."""
