"""What the system tests stand on. docs/testing.md is the manual."""
