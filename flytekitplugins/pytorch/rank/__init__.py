"""The code that runs in a rank: the process that calls the task function."""
