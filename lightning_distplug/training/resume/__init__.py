"""What a checkpoint stores of a fit's place, and how a later fit goes on from there."""
