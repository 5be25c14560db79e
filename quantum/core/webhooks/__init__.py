"""Subscriptions to a project's events, and their delivery."""
