"""Speed and memory, measured beside TRL, Tunix and transformers. See docs/performance.md."""
