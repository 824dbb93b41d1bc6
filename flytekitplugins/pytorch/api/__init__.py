"""The functions that user code calls in a rank."""
