"""The latent cache's writes and its gather, and the work on heads that goes with them."""
