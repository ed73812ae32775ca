"""One command on each host, with rankguard as the launcher. The first host has the hub."""
