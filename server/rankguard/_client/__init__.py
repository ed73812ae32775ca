"""The task's side of a served job."""
