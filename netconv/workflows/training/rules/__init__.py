"""For each operator, the layers that compute the gradients of its inputs."""
