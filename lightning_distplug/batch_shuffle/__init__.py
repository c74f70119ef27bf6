"""The hooks behind `BatchShuffle`."""
