"""Finds a cluster on Kubernetes from the user's kubeconfig."""
