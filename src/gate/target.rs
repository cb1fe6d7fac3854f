//! The mailboxes that a gate can use. A new one is a variant and its two arms.
//!
//! Each variant holds a plain struct with public fields that derives `clap::Args`, so that a program can fill it in
//! without flags or variables. The Terraform module relies on these names:
//!
//! | Target | Variables |
//! |---|---|
//! | `openstack` | `LAMEDUCK_SERVER` |
//! | `aws` | `LAMEDUCK_INSTANCE`, `LAMEDUCK_REGION` |
//! | `gcp` | `LAMEDUCK_INSTANCE`, `LAMEDUCK_ZONE`, `LAMEDUCK_PROJECT` |
//! | `etcd`, `consul` | `LAMEDUCK_NAME`, `LAMEDUCK_GROUP` |

use anyhow::Result;

use super::{Conclusion, Session};

#[derive(Debug, Clone, clap::Subcommand)]
pub enum Target {}

impl Target {
    /// The machine, as messages and `--skip` name it.
    pub fn name(&self) -> &str {
        match *self {
            // Self::Openstack(ref target) => &target.server,
        }
    }

    /// Runs a gate to its end. An error means bad usage, such as missing credentials.
    ///
    /// Opening a mailbox should contact nothing, since only the mailbox's own calls are retried.
    pub async fn run(&self, session: &Session<'_>) -> Result<Conclusion> {
        let name = self.name();
        if let Some(skipped) = session.skipped(name)? {
            return Ok(skipped);
        }
        match *self {
            // Self::Openstack(ref target) => session.run(name, target.open()?).await,
        }
    }
}
