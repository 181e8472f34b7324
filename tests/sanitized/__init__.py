"""The tables' cases under NVIDIA's compute-sanitizer: `python -m tests.sanitized memcheck`, or `racecheck`."""
