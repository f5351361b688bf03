"""What a user asks for, from start to end. The only place that picks and wires parts."""
