"""The live page: a bounded history of the cluster, and the one page that shows it."""
