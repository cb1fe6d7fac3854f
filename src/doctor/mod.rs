//! Whether this machine is protected, and whether its drain fits.
