"""`exec`: one command, inside limits of its own."""
