"""Reads the compile traces, profiles and remote-cache records of a test."""
