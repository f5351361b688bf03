"""Read-only pages on runs and the store, which need no build step and nothing from outside."""

from ratoon.serve.dashboard.app import dashboard_app
from ratoon.serve.dashboard.pages import Page, Paged, PageNumber

__all__ = ["Page", "PageNumber", "Paged", "dashboard_app"]
