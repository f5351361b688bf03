"""Babylon: its database, its recorder's files, and both ends of its simulation bridge."""
