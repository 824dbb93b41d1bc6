"""Integrations with Lightning and transformers."""
