"""What docs/results.md tried beside the package's own options."""
