"""Running on a Ray cluster that the user has started. Ray is imported only when a call asks for it."""
