"""Recipes, and the optimisers that follow them."""
