"""A job that outlives its machines: saving in time, finding the last checkpoint, and torchrun's changing nodes."""
