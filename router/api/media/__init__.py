"""Takes a request's images and videos from its parts to the files that `router/media/` decodes."""
