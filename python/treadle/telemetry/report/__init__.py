"""report.html: one page, without scripts or links to anything else, from a run's logs."""
