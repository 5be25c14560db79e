"""Sample configs and systemd units."""
