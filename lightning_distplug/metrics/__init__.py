"""Merge what the ranks passed to `self.log`, key by key and whichever of them logged it, in every stage."""
