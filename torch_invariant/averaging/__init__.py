"""Tiles of a kernel's average over a group, and their gradients. Knows no kernel class."""
