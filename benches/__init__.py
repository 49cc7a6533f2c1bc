"""Measures the figures of docs/performance.md. `scripts/figures` sets up what it needs."""
