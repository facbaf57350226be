"""Adapters for PFRL's parts and old Gym's environments. They go by duck typing, and import neither at start."""
