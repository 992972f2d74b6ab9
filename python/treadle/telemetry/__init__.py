"""What a run tells of itself: logs, the trace, loggers and the report."""
