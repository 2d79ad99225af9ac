"""Paths, local or remote, and locks on them."""
