"""The gRPC wire: stubs generated from proto/ by `make stubs`, and the channels that carry them."""
