"""A stand-in for the kubelet, kube-proxy, cluster DNS and a volume provisioner, for a process inside `ISOLATE`.

It pulls no image: every container gets this checkout and its virtual environment, read-only. It enforces no resource
limit and no NetworkPolicy.
"""
