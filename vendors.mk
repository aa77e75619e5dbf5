# Tests against the vendors' real libraries. The Makefile includes this.
