"""Averages by a formula, with no sum over the group."""
