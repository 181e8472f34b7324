"""Small faults, planted in copies of the kernels to show that the tests can fail. Run `python -m tests.planted`."""
