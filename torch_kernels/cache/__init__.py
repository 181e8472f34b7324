"""The paged KV cache: writes into it in every format, and copies of it."""
