"""What `Index` is built from: input handling, planning and dispatch."""
