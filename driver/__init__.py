"""Serving a model to i-PI: over sockets, shared memory or MPI, or inside i-PI itself."""
