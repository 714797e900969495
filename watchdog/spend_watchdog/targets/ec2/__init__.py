"""The parts of the `ec2` target."""
