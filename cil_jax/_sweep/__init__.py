"""Sweeps: many runs from one TOML file, which share their bases."""
