//! The platforms on which a gate can reach a machine: one file each.
//!
//! A target is a struct of flags. The provider's arguments are made from them, and the Terraform module sets their
//! variables, so their names must stay.

mod aws;
mod azure;
mod gcp;
mod openstack;
mod store;

use anyhow::Result;
use lameduck_core::text;

use super::{Conclusion, Mailbox, Options, Session};
use crate::variables::Variables;

/// What a target's flags provide.
trait GateTarget {
    /// The machine, as messages and `--skip` name it.
    fn name(&self) -> &str;

    /// The target's name, and the flags that find the same machine again. Those without a value are left out.
    fn address(&self) -> (&'static str, Vec<(&'static str, Option<String>)>);

    /// Reads the credentials. It should contact nothing, since only the mailbox's own calls are retried.
    async fn open(&self, options: &Options, variables: &Variables) -> Result<impl Mailbox>;
}

macro_rules! targets {
    ($($(#[$doc:meta])* $file:ident => $name:ident,)*) => {
        #[derive(Debug, Clone, clap::Subcommand)]
        pub enum Target {
            $($(#[$doc])* $name($file::$name),)*
        }

        impl Target {
            /// The machine, as messages and `--skip` name it.
            pub fn name(&self) -> &str {
                match self { $(Self::$name(target) => target.name(),)* }
            }

            /// The `lameduck gate` command for this machine, for a person to paste.
            pub fn command(&self) -> String {
                match self { $(Self::$name(target) => command(target),)* }
            }

            /// The flags that say where the machine is, apart from those without a value.
            pub fn given_flags(&self) -> Vec<(&'static str, String)> {
                match self { $(Self::$name(target) => given_flags(target),)* }
            }

            /// Runs a gate to its end. An error means bad usage, such as missing credentials.
            pub async fn run(&self, session: &Session<'_>) -> Result<Conclusion> {
                match self { $(Self::$name(target) => run(target, session).await,)* }
            }
        }
    };
}

targets! {
    /// A server on OpenStack or Open Telekom Cloud
    openstack => Openstack,
    /// An EC2 instance
    aws => Aws,
    /// An Azure virtual machine, in a scale set or not
    azure => Azure,
    /// A Compute Engine instance
    gcp => Gcp,
    /// A member of a fleet on etcd, on any platform
    store => Etcd,
    /// A member of a fleet on Consul, on any platform
    store => Consul,
}

fn given_flags(target: &impl GateTarget) -> Vec<(&'static str, String)> {
    let (_, flags) = target.address();
    flags.into_iter().filter_map(|(flag, value)| Some((flag, value.filter(|value| !value.is_empty())?))).collect()
}

fn command(target: &impl GateTarget) -> String {
    let written = |(flag, value): (&str, String)| format!(" --{flag} {}", text::shell_word(&value));
    let flags: String = given_flags(target).into_iter().map(written).collect();
    format!("lameduck gate {}{flags}", target.address().0)
}

async fn run(target: &impl GateTarget, session: &Session<'_>) -> Result<Conclusion> {
    match session.skipped(target.name())? {
        Some(skipped) => Ok(skipped),
        None => session.run(target.name(), target.open(session.options, session.variables)).await,
    }
}
