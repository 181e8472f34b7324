"""`VllmOps`. Each family's module lists its `SCHEMAS` and `RECORDINGS`, which `test_names.py` checks."""
