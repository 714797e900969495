# A Slack app for one watchdog: https://api.slack.com/apps > Create New App > From a manifest.
# With several watchdogs, give each an app and a command of its own. It can read no messages.
display_information:
  name: spend-watchdog
  description: Stops runaway AI agents from spending money
features:
  bot_user:
    display_name: spend-watchdog
  slash_commands:
    - command: /watchdog
      description: See what is being spent, stop it or resume it
      usage_hint: status | ack | stop RULE | resume RULE | allow RULE AMOUNT
      should_escape: false
oauth_config:
  scopes:
    bot: ["chat:write", "commands"]
settings:
  socket_mode_enabled: true
  interactivity:
    is_enabled: true
