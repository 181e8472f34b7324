"""Getting weights onto devices: from a checkpoint at first, and from a trainer's arrays later."""
