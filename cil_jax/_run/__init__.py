"""Runs: their folders, their walk through tasks and stages, and their results."""
