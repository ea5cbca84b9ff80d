"""Tools that measure a data set: `recalibrate` and `diagnose`."""
