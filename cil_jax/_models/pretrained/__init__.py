"""Reads models that others trained, from safetensors and JSON alone. One file a weight layout."""
