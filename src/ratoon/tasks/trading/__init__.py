"""The task ``trading``: a simulated market, played for profit or in a role."""
