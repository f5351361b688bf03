"""Clients of outside servers."""

from ratoon.services.bridge import BridgeClient

__all__ = ["BridgeClient"]
