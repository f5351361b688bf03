"""Messages to tokens and back. Nothing else touches a chat template."""

from ratoon.tokens.renderer import Exchange, Prompt, Renderer

__all__ = ["Exchange", "Prompt", "Renderer"]
