"""Data sets as people bring them: each kind is indexed as a `Catalog`."""
