"""The ArrayRecord sets that `pack` writes."""
