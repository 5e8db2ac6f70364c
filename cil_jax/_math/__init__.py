"""Mathematics that reads no file: losses, heads, metrics, herding, recipes and randomness."""
