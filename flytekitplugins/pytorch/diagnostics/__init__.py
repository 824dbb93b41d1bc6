"""Root-cause analysis of the ranks' results. This package uses no processes or files."""
