"""Finds a project's networks, or builds it one with a way out."""
