//! The output of `terraform show -json PLAN`, as far as the rules need it.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, anyhow, bail, ensure};
use serde::Deserialize;
use serde::de::IgnoredAny;

use super::attributes::{Attributes, Flattened};

const ADVICE: &str = "use `terraform plan -out=tfplan`, then `terraform show -json tfplan > plan.json`";

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Plan {
    pub(super) resource_changes: Vec<ResourceChange>,
    pub(super) prior_state: State,
    pub(super) configuration: Configuration,
    format_version: Option<String>,
    errored: bool,
    /// Every plan has this field, and the JSON form of a state does not.
    planned_values: Option<IgnoredAny>,
    /// Terraform has written this since 1.8, and OpenTofu does not.
    applyable: Option<IgnoredAny>,
    /// Only a state file has this.
    lineage: Option<IgnoredAny>,
    /// Only the log of `terraform plan -json` has this.
    #[serde(rename = "@level")]
    level: Option<IgnoredAny>,
}

#[derive(Debug, Deserialize)]
pub(super) struct ResourceChange {
    pub address: String,
    #[serde(default, rename = "type")]
    pub kind: String,
    pub deposed: Option<String>,
    /// Set if a `moved` block renames it.
    pub previous_address: Option<String>,
    #[serde(default)]
    pub action_reason: String,
    pub change: Change,
}

impl ResourceChange {
    /// Whether it is a gate after the change.
    pub fn is_gate(&self) -> bool {
        self.kind == "lameduck_gate" || self.change.after.has_gate_keys() || self.change.after_unknown.has_gate_keys()
    }
}

#[derive(Debug, Deserialize)]
pub(super) struct Change {
    pub actions: Vec<String>,
    #[serde(default)]
    pub after: Attributes,
    #[serde(default)]
    pub after_unknown: Attributes,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub(super) struct State {
    pub values: StateValues,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub(super) struct StateValues {
    pub root_module: StateModule,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub(super) struct StateModule {
    pub resources: Vec<StateResource>,
    pub child_modules: Vec<StateModule>,
}

#[derive(Debug, Deserialize)]
pub(super) struct StateResource {
    pub address: String,
    pub mode: String,
    #[serde(rename = "type")]
    pub kind: String,
    #[serde(default)]
    pub values: Attributes,
    #[serde(default)]
    pub depends_on: BTreeSet<String>,
    #[serde(default)]
    pub tainted: bool,
    pub deposed_key: Option<String>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub(super) struct Configuration {
    pub root_module: ConfigModule,
    pub provider_config: BTreeMap<String, ProviderConfig>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub(super) struct ProviderConfig {
    pub full_name: String,
    pub alias: Option<String>,
    pub expressions: ProviderArguments,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub(super) struct ProviderArguments {
    /// A plan shows the keys only if the whole expression is a constant.
    pub env: Flattened,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub(super) struct ConfigModule {
    pub resources: Vec<ConfigResource>,
    pub module_calls: BTreeMap<String, ModuleCall>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub(super) struct ModuleCall {
    pub module: ConfigModule,
    pub expressions: GateArguments,
    pub depends_on: Vec<String>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub(super) struct GateArguments {
    /// Its strings include the address of everything that the expression refers to.
    pub server_id: Flattened,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub(super) struct ConfigResource {
    /// The address relative to its module.
    pub address: String,
    pub provider_config_key: String,
    pub provisioners: Vec<IgnoredAny>,
    pub expressions: GateArguments,
    pub depends_on: Vec<String>,
}

impl ConfigModule {
    /// What the `server_id` of the gate in `block` refers to, by addresses from this module.
    pub fn referred_to_by_gate(&self, block: &str) -> Vec<String> {
        let listed = |arguments: &GateArguments| arguments.server_id.strings.iter().map(|it| it.to_string()).collect();
        match self.call_around(block) {
            None => self.resource(block).map(|resource| listed(&resource.expressions)).unwrap_or_default(),
            Some((_, call, "terraform_data.gate")) => listed(&call.expressions),
            Some((name, call, rest)) => within_module(name, call.module.referred_to_by_gate(rest)),
        }
    }

    /// What `block` and the modules around it have in `depends_on`, by addresses from this module.
    pub fn named_in_depends_on(&self, block: &str) -> Vec<String> {
        match self.call_around(block) {
            None => self.resource(block).map(|resource| resource.depends_on.clone()).unwrap_or_default(),
            Some((name, call, rest)) => {
                [call.depends_on.clone(), within_module(name, call.module.named_in_depends_on(rest))].concat()
            }
        }
    }

    fn resource(&self, address: &str) -> Option<&ConfigResource> {
        self.resources.iter().find(|resource| resource.address == address)
    }

    /// The name and the call of the module that `block` is in, and the block's address there.
    fn call_around<'a>(&'a self, block: &'a str) -> Option<(&'a str, &'a ModuleCall, &'a str)> {
        let (name, rest) = block.strip_prefix("module.")?.split_once('.')?;
        Some((name, self.module_calls.get(name)?, rest))
    }
}

fn within_module(name: &str, addresses: Vec<String>) -> Vec<String> {
    addresses.iter().map(|address| format!("module.{name}.{address}")).collect()
}

/// Reads the output of `terraform show -json`, and returns the addresses of the old objects whose replacements exist.
pub fn deposed_in_state(bytes: &[u8]) -> Result<Vec<String>> {
    let state: State = serde_json::from_slice(bytes).map_err(parse_error)?;
    let deposed = state.values.root_module.all_resources().into_iter().filter(|it| it.deposed_key.is_some());
    Ok(deposed.map(|it| it.address.clone()).collect())
}

impl StateModule {
    pub fn all_resources(&self) -> Vec<&StateResource> {
        self.resources.iter().chain(self.child_modules.iter().flat_map(Self::all_resources)).collect()
    }
}

impl Plan {
    /// Reads a plan. Anything but a whole plan is an error, since it would pass as a plan that changes nothing.
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        // A byte order mark overrides the encoding: PowerShell's `>` writes UTF-16.
        let (text, _, _) = encoding_rs::UTF_8.decode(bytes);
        let json = text.as_bytes().trim_ascii();
        match json {
            [] => bail!("it is empty; {ADVICE}"),
            [b'P', b'K', ..] => bail!("it is a binary plan; pass it through `terraform show -json` first"),
            [b'{', ..] => {}
            _ => bail!("it does not begin with a JSON object; {ADVICE}"),
        }
        let mut reader = serde_json::Deserializer::from_slice(json);
        let plan = Self::deserialize(&mut reader).map_err(parse_error)?;
        ensure!(plan.level.is_none(), "it is the log of `terraform plan -json`, not the plan; {ADVICE}");
        ensure!(plan.lineage.is_none(), "it is a state file, not a plan; {ADVICE}");
        reader.end().map_err(parse_error)?;
        let Some(version) = &plan.format_version else { bail!("it is not a Terraform plan; {ADVICE}") };
        ensure!(plan.planned_values.is_some(), "it shows a state, not a plan; {ADVICE}");
        ensure!(version.starts_with("1."), "its format is {version:?}, and this lameduck reads 1.x");
        ensure!(!plan.errored, "Terraform failed while planning, so the plan is incomplete; fix that error first");
        Ok(plan)
    }

    /// A plan does not name the program that made it, so this is true unless it has the marks of Terraform alone.
    pub(super) fn may_be_from_opentofu(&self) -> bool {
        let mut providers = self.configuration.provider_config.values();
        self.applyable.is_none() || providers.any(|config| config.full_name.starts_with("registry.opentofu.org/"))
    }
}

/// Describes a parse error by its position. serde's own message can quote a value, and plans contain secrets.
fn parse_error(error: serde_json::Error) -> anyhow::Error {
    let place = format!("line {}, column {}", error.line(), error.column());
    match error.classify() {
        serde_json::error::Category::Eof => anyhow!("it is cut short at {place}"),
        serde_json::error::Category::Data => anyhow!("it is not shaped like a Terraform plan at {place}; {ADVICE}"),
        _ => anyhow!("it is not valid JSON: {error}"),
    }
}
