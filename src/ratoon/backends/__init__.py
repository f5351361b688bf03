"""What samples and learns."""
