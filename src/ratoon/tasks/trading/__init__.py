"""Trading in a simulated market, for profit or in a role."""
