"""One command on each host, with rankguard as the launcher. One of those is also the hub."""
