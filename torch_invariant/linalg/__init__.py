"""Lazy operators whose solves are exact, whatever GPyTorch's settings say."""
