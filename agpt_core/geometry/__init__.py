"""Token substrates, neighbour graphs and curvature."""
