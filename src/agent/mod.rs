//! The daemon: wires notices, reporters and the control socket to the runner.
