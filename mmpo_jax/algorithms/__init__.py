"""From rollouts to advantages. Each algorithm is one file."""
