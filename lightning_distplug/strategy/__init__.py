"""The strategy, one concern to a class: optimisations, then exact evaluation, then devices and names."""
