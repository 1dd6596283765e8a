"""Keeps models in files that hold only data."""

from .files import load, save

__all__ = ["load", "save"]
