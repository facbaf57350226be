"""Fast paths. Each gives what the plain code gives, to within rounding, and is chosen by the data, never a timer."""
