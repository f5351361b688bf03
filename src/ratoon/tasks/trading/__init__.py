"""Trading in a simulated market, for profit or in a role."""

from ratoon.tasks.trading.roles import Roles
from ratoon.tasks.trading.task import TradingTask

__all__ = ["Roles", "TradingTask"]
