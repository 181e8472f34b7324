"""`python -m benchmarks` checks and times every op against its peers. See `docs/performance.md`."""
