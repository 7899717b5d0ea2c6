"""The tuned forward kernel for AMD chips, in Gluon."""
