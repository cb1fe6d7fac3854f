//! The operator side: asks for a drain and waits for the verdict.
