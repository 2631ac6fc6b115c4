"""Forest attention for accelerators: one piece of mathematics, and a loop over blocks for each platform."""
