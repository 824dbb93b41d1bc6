"""Stored checkpoints: layout, commits, blocks and retention. This package uses no torch and no process group."""
