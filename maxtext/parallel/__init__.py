"""How arrays lie on devices: the mesh, logical axes, and the sharded attention and matmuls."""
