"""Answers whether two files show the same image, and whether a file has changed."""
