"""The GP, its fit, and the estimators that are thin shells on it."""
