"""Helpers and stand-in servers that several test files share."""
