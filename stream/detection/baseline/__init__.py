"""What is expected of one channel from its own past, the time and the inputs."""
