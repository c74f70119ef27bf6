"""How long each rank takes for its part of a step: name a rank that is slow, or give it less work."""
