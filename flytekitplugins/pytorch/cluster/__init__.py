"""Turns the settings and a platform's environment variables into the topology of a job."""
