"""`simulate` and `bridge`: the market, played or served."""
