"""vLLM: a server that draws the answers while the backend learns."""
