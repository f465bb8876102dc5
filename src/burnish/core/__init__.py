"""What every running stage is built on: settings, the reporter, the process group and the watch on its inputs."""
