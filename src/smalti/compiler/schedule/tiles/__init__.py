"""The tile scheduler: which block does which tile of the user's grid, or which share of its steps, and when."""
