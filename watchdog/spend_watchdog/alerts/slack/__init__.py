"""`type: slack`: alerts by webhook or bot token, and with `app_token` buttons and a slash command."""
