"""Lets `pdctl serve` take a command line or a config file that was written for vLLM or FastDeploy."""
