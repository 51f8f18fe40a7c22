"""Timing, sweeps, plots and tuning: what stands behind the `bwkernels` command."""
