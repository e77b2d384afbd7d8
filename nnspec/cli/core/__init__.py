"""Options and output-path checks that several commands share."""
