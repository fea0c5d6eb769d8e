"""The engines that run a call, each a `host.Engine`, and the router that chooses between them."""
