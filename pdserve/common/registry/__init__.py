"""The registry: etcd, or an embedded server that speaks the part of its API that we use."""
