"""What parity catches and what it costs, measured."""
