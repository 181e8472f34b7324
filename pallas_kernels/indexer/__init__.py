"""The ops by which sparse attention chooses its keys."""
