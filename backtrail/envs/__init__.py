"""Every kind of environment behind one vector interface."""
