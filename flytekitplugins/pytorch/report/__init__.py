"""The run report: recording metrics in ranks, adding them up, and publishing the HTML page."""
