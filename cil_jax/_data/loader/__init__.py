"""Chooses each step's batch, and brings it to the devices ahead of time."""
