"""The commands that make a run: `train`, `add`, `refit`, `edit`, `compact` and `import`."""
