apiVersion: v2
name: pdserve
description: An LLM server whose nodes change between prefill and decode without a restart
type: application
# The `sleep` action of a preStop hook is on by default from 1.30.
kubeVersion: ">=1.30.0-0"
version: 0.1.0
appVersion: "0.1.0"
