"""The parts of scripts/gpu-check. Start with cases.py."""
