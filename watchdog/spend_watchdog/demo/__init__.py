"""`demo`: a runaway agent, a provider, Slack and Twilio on loopback, and the real daemon between them."""
