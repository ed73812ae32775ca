"""--warm: a standby for each rank, which has done its imports before the restart."""
