"""Loads a finished run as a model, to predict, evaluate and export."""
