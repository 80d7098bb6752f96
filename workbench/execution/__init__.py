"""What every experiment needs around its own steps: hooks, the engine, progress, room, and where it runs."""
