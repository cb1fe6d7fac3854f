//! Answers Terraform's calls.

use std::cell::{OnceCell, RefCell};

use anyhow::{Context, Result, anyhow};
use prost::Message;
use serde_json::{Map, Value};
use tokio_util::sync::CancellationToken;

use crate::gate::{DRAIN_BEGUN, Gate, PLACE, SERVER_ID};
use crate::groups::Groups;
use crate::lifecycle::{Created, Lifecycle, Memory, Outcome};
use crate::planned_gates::{Machine, PlannedGates};
use crate::plugin::messages::*;
use crate::plugin::schema::Schema;
use crate::plugin::{Call, Values};
use crate::settings::Settings;
use crate::{flags, gate, settings};

#[derive(Default)]
pub struct Provider {
    settings: OnceCell<Settings>,
    groups: Groups,
    created: Created,
    planned: RefCell<PlannedGates>,
    stop: CancellationToken,
}

impl Provider {
    /// The encoded reply, or `None` for a method that is not implemented.
    pub async fn answer(&self, method: &str, call: Call) -> Result<Option<Vec<u8>>> {
        Ok(Some(match method {
            "GetProviderSchema" => schemas().encode_to_vec(),
            "ValidateProviderConfig" | "GetResourceIdentitySchemas" => Vec::new(),
            "ValidateResourceConfig" => checked(read_gate(&call.read::<ConfigRequest>().await?.config).map(drop)),
            "ConfigureProvider" => checked(self.configure(&call.read().await?)),
            "UpgradeResourceState" => upgrade(&call.read().await?)?.encode_to_vec(),
            "ReadResource" => self.refresh(call.read().await?).await?.encode_to_vec(),
            "PlanResourceChange" => self.plan(call.read().await?)?.encode_to_vec(),
            "ApplyResourceChange" => self.apply(call.read().await?).await?.encode_to_vec(),
            "ImportResourceState" => {
                let advice = "Apply it instead: creating a gate for a running server only probes that server.";
                let diagnostics = vec![Diagnostic::error("A gate cannot be imported", advice)];
                ImportResponse { diagnostics }.encode_to_vec()
            }
            "StopProvider" => {
                self.stop();
                Vec::new()
            }
            _ => return Ok(None),
        }))
    }

    /// Ends every call in progress with an error, which keeps its state.
    pub fn stop(&self) {
        self.stop.cancel();
    }

    fn configure(&self, request: &ConfigRequest) -> Result<()> {
        let settings = Settings::read(Values::decode(&request.config)?.unwrap_or_default())?;
        self.settings.set(settings).map_err(|_| anyhow!("the provider is configured already"))
    }

    /// A gate is not something that the cloud holds, so it cannot drift. But one from 0.1.0 learns its place here, and
    /// one whose delete has failed learns that its machine is back in service.
    async fn refresh(&self, request: ReadRequest) -> Result<ReadResponse> {
        let ReadRequest { current_state: mut new_state, mut private } = request;
        if let (Ok(Some(gate)), Some(settings)) = (read_gate(&new_state), self.settings.get()) {
            self.note_in_state(&gate, &private);
            let lifecycle = self.lifecycle(&gate, settings);
            if let Some(place) = lifecycle.locate().await {
                new_state = new_state.with_text(PLACE, Some(&place))?;
            }
            let mut memory = Memory::decode(&private);
            if gate.drain_begun || memory.asked_at.is_some() {
                lifecycle.follow_drain(&mut memory).await;
                new_state = new_state.with_flag(DRAIN_BEGUN, memory.begun)?;
                private = serde_json::to_vec(&memory)?;
            }
        }
        Ok(ReadResponse { new_state, private })
    }

    fn plan(&self, request: ChangeRequest) -> Result<PlanResponse> {
        let (before, after) = (Values::decode(&request.prior_state)?, Values::decode(&request.new_state)?);
        let (is_created, is_deleted, may_probe) = (before.is_none(), after.is_none(), before != after);
        let another_server =
            matches!((before, after), (Some(old), Some(new)) if old.known.get(SERVER_ID) != new.known.get(SERVER_ID));
        let old = read_gate(&request.prior_state).ok().flatten().filter(Gate::is_enabled);
        let mut diagnostics = Vec::from_iter(read_gate(&request.new_state).err().map(invalid));
        diagnostics.extend(old.as_ref().filter(|_| is_deleted || another_server).map(announce_drain));
        let new = read_gate(&request.new_state).ok().flatten().filter(Gate::is_enabled);
        let draining = old.filter(|gate| (is_deleted || another_server) && !self.is_spared(gate, &request.private));
        let mut planned = self.planned.borrow_mut();
        diagnostics.extend(draining.and_then(|gate| planned.add_draining(&self.machine_of(&gate)?)));
        if let Some(machine) = new.and_then(|gate| self.machine_of(&gate)) {
            diagnostics.extend(planned.add_staying(&machine));
            if is_created {
                diagnostics.extend(planned.check_created(&machine));
            }
        }
        Ok(PlanResponse {
            requires_replace: another_server.then(|| AttributePath::to(SERVER_ID)).into_iter().collect(),
            diagnostics,
            planned_state: if may_probe { request.new_state.with_unknown(PLACE)? } else { request.new_state },
            planned_private: request.private,
        })
    }

    /// The machine that `gate` would ask, unless that is not known yet.
    fn machine_of(&self, gate: &Gate) -> Option<Machine> {
        let target = self.settings.get()?.target(gate).ok().filter(|_| !gate.server_id.is_empty())?;
        Some(Machine { server_id: gate.server_id.clone(), name: gate.name().to_owned(), flags: target.given_flags() })
    }

    fn note_in_state(&self, gate: &Gate, private: &[u8]) {
        if let Some(machine) = self.machine_of(gate).filter(|_| gate.is_enabled() && !self.is_spared(gate, private)) {
            self.planned.borrow_mut().add_in_state(&machine);
        }
    }

    /// Whether the delete of `gate` will ask nothing, since it is skipped or knows of its twin.
    fn is_spared(&self, gate: &Gate, private: &[u8]) -> bool {
        let options = self.settings.get().and_then(|settings| flags::options(gate, &settings.variables()).ok());
        options.is_some_and(|options| options.skips(gate.name())) || Memory::decode(private).id_taken
    }

    async fn apply(&self, request: ChangeRequest) -> Result<ApplyResponse> {
        let mut memory = Memory::decode(&request.private);
        let (before, after) = (read_gate(&request.prior_state)?, read_gate(&request.new_state)?);
        memory.seen_in = before.as_ref().and_then(|gate| gate.place.clone());
        let outcome = self.change(before.as_ref(), after.as_ref(), &mut memory).await?;
        // After a failed create this is null. A gate left tainted would drain its server when it is replaced.
        let new_state = match outcome {
            Ok(_) => request.new_state.with_text(PLACE, memory.seen_in.as_deref())?,
            Err(_) if memory.begun || before.is_some_and(|gate| gate.drain_begun) => {
                request.prior_state.with_flag(DRAIN_BEGUN, memory.begun)?
            }
            Err(_) => request.prior_state,
        };
        let private = serde_json::to_vec(&memory)?;
        Ok(ApplyResponse { new_state, private, diagnostics: outcome.unwrap_or_else(Some).into_iter().collect() })
    }

    fn lifecycle<'a>(&'a self, gate: &'a Gate, settings: &'a Settings) -> Lifecycle<'a> {
        Lifecycle { gate, settings, groups: &self.groups, created: &self.created, stop: &self.stop }
    }

    async fn change(&self, before: Option<&Gate>, after: Option<&Gate>, memory: &mut Memory) -> Result<Outcome> {
        let settings = self.settings.get().context("the provider is not configured")?;
        let of = |gate| self.lifecycle(gate, settings);
        Ok(match (before, after) {
            (None, None) => Ok(None),
            (None, Some(gate)) => of(gate).create(memory).await,
            (Some(before), Some(gate)) => of(gate).update(before, memory).await,
            (Some(gate), None) => of(gate).delete(memory).await,
        })
    }
}

fn schemas() -> SchemaResponse {
    let resource_schemas = [(gate::TYPE.to_owned(), Schema { block: gate::schema() })].into();
    let capabilities = Capabilities { plan_destroy: true };
    SchemaResponse { provider: Schema { block: settings::schema() }, resource_schemas, capabilities }
}

fn read_gate(value: &DynamicValue) -> Result<Option<Gate>> {
    Values::decode(value)?.as_ref().map(Gate::read).transpose()
}

fn invalid(error: anyhow::Error) -> Diagnostic {
    Diagnostic::error("Invalid lameduck argument", format!("{error:#}"))
}

fn checked(result: Result<()>) -> Vec<u8> {
    ConfigResponse { diagnostics: result.err().map(invalid).into_iter().collect() }.encode_to_vec()
}

/// Drops the attributes that another release added, which Terraform would refuse. It reads a missing one as null.
fn upgrade(request: &UpgradeRequest) -> Result<UpgradeResponse> {
    let mut state: Map<String, Value> = serde_json::from_slice(&request.raw_state.json)?;
    let attributes = gate::schema().attributes;
    state.retain(|name, _| attributes.iter().any(|attribute| attribute.name == *name));
    Ok(UpgradeResponse { upgraded_state: DynamicValue { msgpack: Vec::new(), json: serde_json::to_vec(&state)? } })
}

/// The name is in the summary, since Terraform shows only one of several warnings that share theirs.
fn announce_drain(gate: &Gate) -> Diagnostic {
    let detail = match gate.keep {
        true => "It will then be kept, and the apply will stop, since its gate has `keep = true`.",
        false => "Its server is deleted only if the drain succeeds.",
    };
    Diagnostic::warning(format!("Machine {} will drain", gate.name()), detail)
}
