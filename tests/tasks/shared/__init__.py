"""Task functions that import no SDK, so that both front ends run them."""
