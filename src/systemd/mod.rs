//! The client of systemd: logind, PID 1 and notifications, and installing lameduck's units.

#[cfg(target_os = "linux")]
pub mod activation;
#[cfg(target_os = "linux")]
pub mod bus;
#[cfg(target_os = "linux")]
pub mod button;
#[cfg(target_os = "linux")]
pub mod config_watch;
#[cfg(target_os = "linux")]
pub mod install;
#[cfg(target_os = "linux")]
pub mod limit;
#[cfg(target_os = "linux")]
pub mod lock;
#[cfg(target_os = "linux")]
pub mod logind;
#[cfg(target_os = "linux")]
mod logind_config;
#[cfg(target_os = "linux")]
mod manager;
#[cfg(target_os = "linux")]
pub mod notify;
#[cfg(target_os = "linux")]
mod private;
#[cfg(target_os = "linux")]
mod results;
#[cfg(target_os = "linux")]
mod stop_set;
#[cfg(target_os = "linux")]
mod unit;
#[cfg(target_os = "linux")]
mod unit_end;
pub mod unit_files;
mod unit_name;

use lameduck_core::protocol::Kind;
pub use unit_name::UnitName;
#[cfg(target_os = "linux")]
pub use {
    button::power_buttons,
    lock::{Inherited, inherit},
    manager::Manager,
    results::UnitResults,
    unit::Unit,
    unit_end::KILLED,
};

pub const AGENT_UNIT: &str = "lameduck.service";
pub const GUARD_UNIT: &str = "lameduck-guard.service";

pub fn is_lameduck_unit(name: &str) -> bool {
    [AGENT_UNIT, GUARD_UNIT].contains(&name)
}

/// An id for this start of userspace, which a soft-reboot changes. Returns `None` if PID 1 cannot be reached.
#[cfg(target_os = "linux")]
pub async fn userspace_id() -> Option<String> {
    // Before systemd 256 the manager's own timestamps survive a soft-reboot, but every soft-reboot starts this target
    // anew.
    let target = Manager::connect().await.ok()?.unit("sysinit.target").await.ok()?;
    target.active_since().await.ok().map(|microseconds| microseconds.to_string())
}

/// What a shutdown action means for the machine. logind's actions and PID 1's targets have the same names.
fn kind_of(action: &str) -> Option<Kind> {
    match action {
        "poweroff" | "halt" => Some(Kind::Stop),
        "reboot" | "kexec" | "soft-reboot" => Some(Kind::Reboot),
        _ => None,
    }
}
