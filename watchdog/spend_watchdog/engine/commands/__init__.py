"""What a person can ask of the engine, whichever way it arrives: one module for each command."""
