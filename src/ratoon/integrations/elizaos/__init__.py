"""ElizaOS: its should-respond gate, and the flags and profiles of its old trainer."""
