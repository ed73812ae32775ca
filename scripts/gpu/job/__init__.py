"""The training job that every case runs. It knows nothing of its launcher."""
