"""Where data and compute meet: steps, the plan, and the engine that runs it."""
