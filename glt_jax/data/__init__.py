"""Value types and the time grid."""
