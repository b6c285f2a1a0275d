apiVersion: v2
name: pdserve
description: An LLM server whose nodes change between prefill and decode without a restart
type: application
version: 0.1.0
appVersion: "0.1.0"
