"""What evaluation steps return: collected, put in order, and joined across ranks."""
