"""The NumPy back end: slow, plain, and what the others are checked against."""
