"""Views of the verdict: the record, the summary, the trace and the tracker."""
