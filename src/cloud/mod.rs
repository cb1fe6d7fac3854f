//! One folder for each cloud: its client, its notices and its mailbox.

pub mod aws;
pub mod azure;
pub mod gcp;
pub mod openstack;
pub mod otc_scaling;
