"""The tuned kernels for AMD chips, in Gluon."""
