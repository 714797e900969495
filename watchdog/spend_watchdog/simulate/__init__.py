"""`simulate`: what a config would lose, from the real engine in virtual time."""
