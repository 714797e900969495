apiVersion: v2
name: spend-watchdog
description: Stops runaway AI agents from spending their owners' money.
type: application
version: 0.2.0
appVersion: 0.2.0
