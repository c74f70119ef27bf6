"""Which batch each rank gets in a training step: loaders, parts of global batches, split streams and loans."""
