"""`run_job`, the boundary between a workflow engine's front end and the core, and the three ways it starts ranks."""
