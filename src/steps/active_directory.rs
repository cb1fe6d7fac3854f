//! `active_directory`: deletes a computer account through `adcli`.

use anyhow::{Context as _, Result, anyhow, bail, ensure};
use lameduck_core::text;
use lameduck_remote::values::ConfigPath;
use lameduck_remote::{files, retry};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{CommandLine, Context, Environment, StepKind, service};
use crate::host::identity::{host_name, short_name};
use crate::host::placeholders::Place;
use crate::host::process;
use crate::host::trust::Trust;

const ADCLI: &str = "adcli";
/// The length to which adcli cuts a host name to make an account's name.
const ACCOUNT_NAME_LENGTH: usize = 15;
/// The messages of adcli, Kerberos and LDAP for a controller that does not answer. adcli's exit status does not show
/// that.
const UNREACHABLE_MESSAGES: [&str; 6] = [
    "Couldn't find usable domain controller",
    "Couldn't connect to host",
    "Couldn't resolve host",
    "Cannot contact any KDC",
    "Can't contact LDAP server",
    "Server is unavailable",
];

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ActiveDirectory {
    /// The domain's DNS name. Default: the domain in this machine's host name.
    domain: Option<String>,
    /// The account's name or the computer's full DNS name. Default: this machine's.
    computer: Option<String>,
    /// A user with the right "Delete Computer objects". Default: the holder of the Kerberos ticket in KRB5CCNAME.
    user: Option<String>,
    /// Holds the password of `user`.
    password_file: Option<ConfigPath>,
    /// The domain controller. Default: one that DNS names.
    controller: Option<String>,
    /// Uses port 636. LDAPTLS_CACERT names the CA.
    #[serde(default)]
    ldaps: bool,
    /// Succeeds if there is no such account, which otherwise counts as a wrong name.
    #[serde(default)]
    missing_ok: bool,
}

/// Records that the account existed, so that its absence is success for a later attempt that asks in the same way.
#[derive(Serialize, Deserialize)]
struct Found {
    computer: String,
}

struct Account {
    domain: String,
    computer: String,
}

/// What the directory holds of an account.
#[derive(Default)]
struct Entry {
    /// The name of the machine that joined with it, in lower case.
    dns_name: Option<String>,
}

impl ActiveDirectory {
    fn account(&self) -> Result<Account> {
        let host = host_name();
        let domain_of = |name: &str| name.split_once('.').map(|(_, domain)| domain.to_owned());
        let domain = self.domain.clone().or_else(|| domain_of(self.computer.as_ref().unwrap_or(&host)));
        let domain = domain.context("the computer's name does not include a domain; set `domain`")?;
        let computer = match &self.computer {
            Some(name) => name.trim_end_matches('$').to_owned(),
            None if host.contains('.') => host,
            // Given a full name, adcli shortens it to an account's name as it did when joining.
            None => format!("{host}.{domain}"),
        };
        Ok(Account { domain, computer })
    }

    /// Runs one adcli command. Returns what it showed of the account, or `None` if there is no such account.
    async fn adcli(
        &self,
        context: &Context,
        verb: &str,
        Account { domain, computer }: &Account,
    ) -> Result<Option<Entry>> {
        let mut process = CommandLine::Argv(vec![ADCLI.to_owned()]).prepare(context).await?.process;
        process.command.env("LC_ALL", "C").arg(verb).arg(format!("--domain={domain}"));
        process.command.args(self.controller.iter().map(|controller| format!("--domain-controller={controller}")));
        process.command.args(self.ldaps.then_some("--use-ldaps"));
        if let (Some(user), Some(path)) = (&self.user, &self.password_file) {
            process.command.arg(format!("--login-user={user}")).arg("--stdin-password");
            process.stdin = Some(process::input(files::read_secret(path)?.as_bytes())?);
        } else {
            process.command.args(["--login-ccache", "--no-password"]);
        }
        // adcli cuts only a full name to the length of an account's.
        let needs_domain = computer.len() > ACCOUNT_NAME_LENGTH && !computer.contains('.');
        process.command.arg(if needs_domain { format!("{computer}.{domain}") } else { computer.clone() });
        // This avoids `Context::execute`, which would log the account's attributes, and hide why a private step failed.
        let (mut message, mut entry, mut is_host_name_next) = (None, Entry::default(), false);
        let on_line = |line: process::Line<'_>| {
            if let Some(text) = line.text.strip_prefix("adcli: ") {
                message = Some(text.to_owned());
            }
            let text = line.text.trim();
            if std::mem::replace(&mut is_host_name_next, text == "dNSHostName:") && text != "- not set -" {
                entry.dns_name = Some(text.to_lowercase());
            }
        };
        let status = process.run(&context.stop, on_line).await?;
        if status.success() {
            return Ok(Some(entry));
        }
        self.interpret(domain, &message.unwrap_or_else(|| process::describe_exit(status))).map(|()| None)
    }

    /// Interprets the message of a failed command: `Ok` if there is no such account, and otherwise an error with
    /// its fix.
    fn interpret(&self, domain: &str, message: &str) -> Result<()> {
        let cause = text::one_line(message.split_once(": ").map_or(message, |(_, cause)| cause), 170);
        let place = self.controller.as_ref().map_or_else(|| domain.to_owned(), |name| format!("{domain} at {name}"));
        if cause.starts_with("No computer account for") {
            return Ok(());
        }
        if UNREACHABLE_MESSAGES.iter().any(|phrase| message.contains(phrase)) {
            let fix = "check `domain`, `controller` and this machine's DNS";
            return Err(retry::transient(anyhow!("cannot reach {place}: {cause}; {fix}")));
        }
        if message.contains("Couldn't authenticate") {
            let fix = if self.user.is_some() { "check" } else { "run kinit, or set" };
            bail!("{place} refused the credentials; {fix} `user` and `password_file` ({cause})");
        }
        if message.contains("Insufficient permissions") {
            bail!("{place} refused; grant the user \"Delete Computer objects\" on the account's container ({cause})");
        }
        bail!("adcli failed for {place}: {cause}")
    }

    /// Whether `entry` is certain to be the account of the computer that the config means.
    async fn is_meant(&self, context: &Context, account: &Account, entry: &Entry) -> bool {
        let name = account.computer.to_lowercase();
        let is_cut = short_name(&name).len() > ACCOUNT_NAME_LENGTH;
        let may_be_shared = self.computer.as_ref().is_some_and(|it| is_own_longest_name(it, &host_name()));
        match (&self.computer, &entry.dns_name) {
            (None, None) => false,
            (None, Some(joined)) => {
                let is_joined = |own: &str| own.eq_ignore_ascii_case(joined);
                is_joined(&name)
                    || is_joined(&host_name())
                    || service::full_host_name(context).await.is_some_and(|own| is_joined(&own))
            }
            (Some(_), None) => !is_cut,
            (Some(_), Some(joined)) if name.contains('.') => {
                [name.as_str(), short_name(&name)].contains(&joined.as_str())
            }
            (Some(_), Some(joined)) => !(is_cut || may_be_shared) || short_name(joined) == name,
        }
    }

    /// Returns whether the account exists, and refuses one that may be another machine's. A missing one is an error
    /// unless it `may_be_gone`.
    async fn find(&self, context: &Context, account: &Account, may_be_gone: bool) -> Result<bool> {
        let Account { domain, computer } = account;
        let Some(entry) = self.adcli(context, "show-computer", account).await? else {
            ensure!(
                may_be_gone,
                "{domain} has no computer account {computer:?}; correct `computer`, or set `missing_ok = true` if it may be gone already"
            );
            return Ok(false);
        };
        ensure!(
            self.is_meant(context, account, &entry).await,
            "the account that {domain} has for {computer} may be another machine's, since its dNSHostName is {}; \
             set `computer` to the account's own name, with its `$`",
            entry.dns_name.as_deref().unwrap_or("not set")
        );
        Ok(true)
    }
}

/// Whether `computer` is this machine's short name, and also the account's name of any machine whose name goes on.
fn is_own_longest_name(computer: &str, host: &str) -> bool {
    computer.len() == ACCOUNT_NAME_LENGTH && computer.eq_ignore_ascii_case(short_name(host))
}

impl StepKind for ActiveDirectory {
    fn describe(&self) -> String {
        let domain = self.domain.as_deref().unwrap_or("its domain");
        format!("delete the account of {} from {domain}", self.computer.as_deref().unwrap_or("this machine"))
    }

    fn templates(&mut self) -> Vec<(&mut String, Place)> {
        service::names(&mut self.computer)
    }

    fn validate(&self) -> Result<()> {
        ensure!(self.user.is_some() == self.password_file.is_some(), "`user` and `password_file` go together");
        let computer = self.computer.as_deref().map(|name| name.trim_end_matches('$'));
        for (key, name) in [("domain", self.domain.as_deref()), ("computer", computer)] {
            // Anything else could be an option to adcli, or a pattern that matches another account.
            let is_valid = |name: &str| {
                name.starts_with(char::is_alphanumeric)
                    && name.chars().all(|c| c.is_alphanumeric() || "-_.".contains(c))
            };
            ensure!(name.is_none_or(is_valid), "`{key}` must be a host name: letters, digits, `-`, `_` and `.`");
        }
        Ok(())
    }

    fn verify(&self, _: &Environment, _: Trust) -> Result<()> {
        self.password_file.iter().try_for_each(|path| files::read_secret(path).map(drop))
    }

    fn command(&self) -> Option<CommandLine> {
        Some(CommandLine::Argv(vec![ADCLI.to_owned()]))
    }

    fn irreversible(&self) -> bool {
        true
    }

    fn checks(&self) -> bool {
        true
    }

    async fn run(&self, context: &Context) -> Result<()> {
        let account = self.account()?;
        let Account { domain, computer } = &account;
        context.detail(format!("deleting {computer} from {domain}"));
        // Each try looks first, since another machine may have taken the name meanwhile.
        let subject = json!([domain, self.controller, self.user]).to_string();
        let is_always_asked_alike = self.controller.is_some() && self.user.is_some();
        let delete = async || {
            let found = context.recall_about::<Option<Found>>(&subject)?.flatten();
            let was_found = found.is_some_and(|found| found.computer == *computer);
            if !self.find(context, &account, was_found || self.missing_ok).await? {
                return Ok(was_found);
            }
            context.remember_about(&subject, &Found { computer: computer.clone() }).await?;
            let error = match self.adcli(context, "delete-computer", &account).await {
                Ok(Some(_)) => return Ok(true),
                // It may have been deleted with the reply lost, or be deleted by hand after a refusal.
                Err(error) if retry::is_transient(&error) || is_always_asked_alike => return Err(error),
                Err(error) => error,
                Ok(None) => retry::transient(anyhow!("{domain} found no {computer} to delete")),
            };
            // It is still there, and the next look may reach a controller that does not know it yet.
            context.remember_about(&subject, &None::<Found>).await?;
            Err(error)
        };
        if !context.retry(delete).await? {
            context.detail(format!("{domain} has no {computer}"));
            return Ok(());
        }
        context.detail(format!("deleted {computer} from {domain}"));
        Ok(())
    }

    async fn check(&self, context: &Context) -> Result<Option<String>> {
        let account = self.account()?;
        let Some(entry) = self.adcli(context, "show-computer", &account).await? else { return Ok(None) };
        Ok(self
            .is_meant(context, &account, &entry)
            .await
            .then(|| format!("{} has {} again", account.domain, account.computer)))
    }

    async fn probe(&self, context: &Context) -> Result<Option<String>> {
        let account = self.account()?;
        let verb = if self.find(context, &account, self.missing_ok).await? { "has" } else { "has no" };
        Ok(Some(format!("{} accepts the credentials and {verb} {}", account.domain, account.computer)))
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_this_machines_own_name_of_full_length_is_doubted() {
        let doubted = ["WEB-production1", "web-production1$", "web-production2"]
            .map(|computer| super::is_own_longest_name(computer, "web-production1.corp.example"));
        assert_eq!(doubted, [true, false, false]);
    }
}
