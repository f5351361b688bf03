"""Messages to tokens and back. Nothing else touches a chat template."""

from ratoon.tokens.renderer import Renderer

__all__ = ["Renderer"]
