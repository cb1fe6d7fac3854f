//! `gate etcd` and `gate consul`: requests and answers are keys in the fleet's store.

mod mailbox;

use std::rc::Rc;

use anyhow::Result;

use self::mailbox::StoreMailbox;
use super::GateTarget;
use crate::clients::store::group::Group;
use crate::clients::store::{Access, Backend, Credentials};
use crate::gate::{Conclusion, Mailbox, Options, Session};
use crate::variables::Variables;

#[derive(Debug, Clone, Default, PartialEq, clap::Args)]
#[group(id = "member")]
pub struct Member {
    /// The `group` of the machine's [fleet] table
    #[arg(long, env = "LAMEDUCK_GROUP")]
    pub group: String,
    /// The machine's name in it: its host name, unless the table gives one
    #[arg(long, env = "LAMEDUCK_NAME")]
    pub name: String,
    /// The store's addresses [default: ETCDCTL_ENDPOINTS or CONSUL_HTTP_ADDR, or else the usual port of this host]
    #[arg(long, env = "LAMEDUCK_ADDRESS", value_name = "URL,…", value_delimiter = ',')]
    pub address: Vec<String>,
    #[command(flatten)]
    pub credentials: Credentials,
}

#[derive(Debug, Clone, clap::Args)]
#[group(skip)]
pub struct Etcd {
    #[command(flatten)]
    member: Member,
}

impl GateTarget for Etcd {
    fn name(&self) -> &str {
        &self.member.name
    }

    fn address(&self) -> (&'static str, Vec<(&'static str, Option<String>)>) {
        ("etcd", self.member.flags())
    }

    async fn open(&self, options: &Options, variables: &Variables) -> Result<impl Mailbox> {
        self.member.open(Backend::Etcd, options, variables)
    }
}

#[derive(Debug, Clone, clap::Args)]
#[group(skip)]
pub struct Consul {
    #[command(flatten)]
    member: Member,
}

impl GateTarget for Consul {
    fn name(&self) -> &str {
        &self.member.name
    }

    fn address(&self) -> (&'static str, Vec<(&'static str, Option<String>)>) {
        ("consul", self.member.flags())
    }

    async fn open(&self, options: &Options, variables: &Variables) -> Result<impl Mailbox> {
        self.member.open(Backend::Consul, options, variables)
    }
}

impl Member {
    fn flags(&self) -> Vec<(&'static str, Option<String>)> {
        let Credentials { token_file, user, password_file, ca_file, cert_file, key_file } = &self.credentials;
        let files = [
            ("token-file", token_file),
            ("password-file", password_file),
            ("ca-file", ca_file),
            ("cert-file", cert_file),
            ("key-file", key_file),
        ];
        let files = files.map(|(flag, path)| (flag, path.as_ref().map(|path| path.display().to_string())));
        let place = [("address", self.address.join(",")), ("group", self.group.clone()), ("name", self.name.clone())];
        place
            .map(|(flag, value)| (flag, Some(value)))
            .into_iter()
            .chain([("user", user.clone())])
            .chain(files)
            .collect()
    }

    fn open(&self, backend: Backend, options: &Options, variables: &Variables) -> Result<StoreMailbox> {
        let addresses = self.address.iter().filter(|address| !address.is_empty()).cloned().collect();
        let access = self.credentials.apply(Access::new(backend, addresses, variables));
        access.verify()?;
        StoreMailbox::open(Rc::new(Group::new(access, &self.group)?), &self.name, options)
    }
}

impl Session<'_> {
    /// Runs a gate for the member `name` of a group that is open already.
    pub async fn run_in_group(&self, group: Rc<Group>, name: &str) -> Result<Conclusion> {
        self.run(name, async { StoreMailbox::open(group, name, self.options) }).await
    }
}
