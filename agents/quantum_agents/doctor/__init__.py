"""`quantum doctor`: the agent's own checks, run without the agent. It changes nothing."""
