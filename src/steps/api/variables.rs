//! Settings that come from a key, or else from a product's usual variable.

use anyhow::Result;

use crate::config::{self, ConfigPath};
use crate::files;
use crate::http::Tls;
use crate::steps::Environment;

/// Where a product's usual variables are looked up. A key in the config comes before any of them.
#[derive(Debug, Clone, Copy)]
pub enum Variables<'a> {
    /// The step's `env` and `env_file`, then the process's own.
    Step(&'a Environment),
    Process,
}

impl Variables<'_> {
    pub fn get(self, name: &str) -> Result<Option<String>> {
        match self {
            Self::Step(environment) => environment.variable(name),
            Self::Process => Ok(config::variable(name)),
        }
    }

    /// The first of the variables that is set.
    pub fn first(self, names: &[&str]) -> Result<Option<String>> {
        names.iter().find_map(|name| self.get(name).transpose()).transpose()
    }

    /// `key`, or else the variable.
    pub fn or(self, key: Option<&str>, name: &str) -> Result<Option<String>> {
        key.map_or_else(|| self.get(name), |value| Ok(Some(value.to_owned())))
    }

    pub fn path(self, key: Option<&ConfigPath>, name: &str) -> Result<Option<ConfigPath>> {
        key.map_or_else(|| Ok(self.get(name)?.map(|path| ConfigPath(path.into()))), |path| Ok(Some(path.clone())))
    }

    /// The secret in `file`, or else in the first of the variables that is set.
    pub fn secret(self, file: Option<&ConfigPath>, names: &[&str]) -> Result<Option<String>> {
        if let Some(path) = file {
            return files::read_secret(path).map(Some);
        }
        Ok(self.first(names)?.map(|value| value.trim().to_owned()))
    }

    /// `keys`, completed from the variables that name the CA, the client certificate and its key.
    pub fn tls(self, keys: &Tls, [ca, certificate, key]: [&str; 3]) -> Result<Tls> {
        let ca_file = self.path(keys.ca_file.as_ref(), ca)?;
        if keys.cert_file.is_some() {
            // A key from a variable would belong to another certificate.
            return Ok(Tls { ca_file, ..keys.clone() });
        }
        Ok(Tls { ca_file, cert_file: self.path(None, certificate)?, key_file: self.path(keys.key_file.as_ref(), key)? })
    }
}
