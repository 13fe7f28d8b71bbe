"""What a profiled run shows, and the machine that it ran on."""
