"""Reads a loader's epochs so that they can be resumed. Loader workers import this package, so it must stay light."""
