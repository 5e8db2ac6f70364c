"""Configs: their defaults, how files and flags overlay them, and what makes one valid."""
