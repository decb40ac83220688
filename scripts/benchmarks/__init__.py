"""Speed and memory as ratios to peers, a module per area. `scripts/benchmark` runs them."""
