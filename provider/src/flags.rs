//! Arguments as flags of `lameduck gate`. Schemas come from its clap definitions, so a new mailbox needs nothing here.

use anyhow::{Context, Result, anyhow};
use clap::error::{ContextKind, ErrorKind};
use clap::{Arg, ArgAction, ArgMatches, Args, Command, FromArgMatches, Subcommand};
use lameduck::cli::without_empty_variables;
use lameduck::gate::{Options, Target};
use serde_json::{Map, Value};

use crate::gate::Gate;
use crate::plugin::schema::{Attribute, Block, NestedBlock, Type};

/// The flags that name the machine, one for each mailbox.
const MACHINE: [&str; 3] = ["server", "instance", "name"];
/// The options that a resource may set.
const OPTIONS: [&str; 8] = ["kind", "teardown", "then", "if_off", "if_silent", "ack_timeout", "off_timeout", "timeout"];

fn targets() -> Command {
    without_empty_variables(Target::augment_subcommands(Command::new("gate").no_binary_name(true)))
}

fn option_flags() -> Command {
    without_empty_variables(Options::augment_args(Command::new("gate").no_binary_name(true)))
}

pub fn mailboxes() -> Vec<String> {
    targets().get_subcommands().map(|target| target.get_name().to_owned()).collect()
}

pub fn has_flag(mailbox: &str, name: &str) -> bool {
    targets()
        .find_subcommand(mailbox)
        .is_some_and(|target| target.get_arguments().any(|flag| attribute_name(flag) == name))
}

fn attribute_name(flag: &Arg) -> String {
    flag.get_long().unwrap_or_default().replace('-', "_")
}

fn attribute(flag: &Arg) -> Attribute {
    let kind = match flag.get_action() {
        ArgAction::SetTrue => Type::Bool,
        ArgAction::Append => Type::Strings,
        _ => Type::String,
    };
    Attribute::optional(&attribute_name(flag), kind, &flag.get_help().map(ToString::to_string).unwrap_or_default())
}

pub fn option_attributes() -> Vec<Attribute> {
    option_flags().get_arguments().map(attribute).filter(|attribute| OPTIONS.contains(&&*attribute.name)).collect()
}

/// For the provider block: a block for each mailbox, with every flag that does not name the machine.
pub fn mailbox_blocks() -> Vec<NestedBlock> {
    let block = |target: &Command| {
        let attributes = target.get_arguments().map(attribute).filter(|attribute| !MACHINE.contains(&&*attribute.name));
        let description = target.get_about().map(ToString::to_string).unwrap_or_default();
        NestedBlock::single(target.get_name(), Block { attributes: attributes.collect(), blocks: vec![], description })
    };
    targets().get_subcommands().map(block).collect()
}

/// `--flag=value`, so that no value can be taken for a flag.
fn spell(flag: &Arg, value: &Value) -> Vec<String> {
    let long = flag.get_long().unwrap_or_default();
    match value {
        Value::Null | Value::Bool(false) => Vec::new(),
        Value::Bool(true) => vec![format!("--{long}")],
        Value::Array(items) => items.iter().flat_map(|item| spell(flag, item)).collect(),
        Value::String(text) => vec![format!("--{long}={text}")],
        other => vec![format!("--{long}={other}")],
    }
}

fn spell_all(command: &Command, values: &Map<String, Value>) -> Vec<String> {
    let flags = command.get_arguments().filter_map(|flag| Some(spell(flag, values.get(&attribute_name(flag))?)));
    flags.flatten().collect()
}

fn parse(command: Command, arguments: Vec<String>) -> Result<ArgMatches> {
    command.try_get_matches_from(arguments).map_err(|error| explain(&error))
}

/// clap's message in terms of arguments rather than flags.
fn explain(error: &clap::Error) -> anyhow::Error {
    let context = |kind| error.get(kind).map(ToString::to_string);
    let Some(flags) = context(ContextKind::InvalidArg) else { return anyhow!("{}", error.kind()) };
    let names = flags.split(' ').filter_map(|word| Some(format!("`{}`", word.strip_prefix("--")?.replace('-', "_"))));
    let names = names.collect::<Vec<_>>().join(", ");
    match (error.kind(), std::error::Error::source(error), context(ContextKind::ValidValue)) {
        (ErrorKind::MissingRequiredArgument, ..) => anyhow!("{names} must be set"),
        (_, Some(cause), _) => anyhow!("{names}: {cause}"),
        (_, _, Some(valid)) if !valid.is_empty() => anyhow!("{names} must be one of {valid}"),
        (kind, ..) => anyhow!("{names}: {kind}"),
    }
}

pub fn check_options(values: &Map<String, Value>) -> Result<()> {
    let command = option_flags().mut_args(|flag| flag.env(None));
    let arguments = spell_all(&command, values);
    parse(command, arguments).map(drop)
}

/// A `LAMEDUCK_*` variable outranks the argument, since a delete sees only the values in state.
pub fn options(gate: &Gate) -> Result<Options> {
    let (command, mut values) = (option_flags(), gate.options.clone());
    for flag in command.get_arguments().filter(|flag| flag.get_env().and_then(std::env::var_os).is_some()) {
        values.remove(&attribute_name(flag));
    }
    let arguments = spell_all(&command, &values);
    let matches = parse(command, arguments).context("a LAMEDUCK_* variable is not valid")?;
    let server_id = Some(gate.server_id.clone());
    // A LAMEDUCK_PROBE left in the environment must not turn a drain into something that passes without one.
    Ok(Options { probe: false, cancel: false, status: false, server_id, ..Options::from_arg_matches(&matches)? })
}

/// `defaults` is the provider's block for the gate's mailbox.
pub fn target(gate: &Gate, defaults: Option<&Value>) -> Result<Target> {
    let address = &gate.address;
    let mut values = defaults.and_then(Value::as_object).cloned().unwrap_or_default();
    let mut machine = gate.server_id.as_str();
    // The `id` of a google_compute_instance.
    if let ["projects", project, "zones", zone, "instances", name] = machine.split('/').collect::<Vec<_>>()[..] {
        values.extend([("project".into(), project.into()), ("zone".into(), zone.into())]);
        machine = name;
    }
    values.extend(MACHINE.map(|flag| (flag.into(), address.name.as_deref().unwrap_or(machine).into())));
    let place = [
        ("region", &address.region),
        ("zone", &address.zone),
        ("project", &address.project),
        ("group", &address.group),
    ];
    values.extend(place.into_iter().filter_map(|(flag, value)| Some((flag.into(), value.as_deref()?.into()))));

    let command = targets();
    let mailbox = command.find_subcommand(&address.mailbox).context("this release has no such `mailbox`")?;
    let mut arguments = vec![address.mailbox.clone()];
    arguments.extend(spell_all(mailbox, &values));
    Ok(Target::from_arg_matches(&parse(command, arguments)?)?)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn every_mailbox_has_one_flag_that_names_the_machine() {
        for target in targets().get_subcommands() {
            let naming = target.get_arguments().filter(|flag| MACHINE.contains(&&*attribute_name(flag)));
            assert_eq!(naming.count(), 1, "{}", target.get_name());
        }
        assert_eq!(option_attributes().len(), OPTIONS.len());
    }

    #[test]
    fn a_resource_outranks_the_provider_block() {
        let target = |gate, block| target(&serde_json::from_value(gate).unwrap(), Some(&block)).unwrap();
        let gate = json!({"mailbox": "gcp", "server_id": "projects/shop/zones/z-1/instances/web"});
        let Target::Gcp(gcp) = target(gate, json!({"zone": "z-2"})) else { panic!() };
        assert_eq!([gcp.project, gcp.zone, gcp.instance], ["shop", "z-1", "web"]);

        let gate = json!({"mailbox": "aws", "server_id": "i-0a", "region": "r-1", "group": "web"});
        let Target::Aws(aws) = target(gate, json!({"region": "r-2", "profile": "ops"})) else { panic!() };
        assert_eq!([aws.instance, aws.region.unwrap(), aws.profile.unwrap()], ["i-0a", "r-1", "ops"]);
    }

    #[test]
    fn an_id_stays_a_value() {
        let gate = serde_json::from_value(json!({"server_id": "--help", "mailbox": "openstack"})).unwrap();
        assert_eq!(target(&gate, None).unwrap().name(), "--help");
    }
}
