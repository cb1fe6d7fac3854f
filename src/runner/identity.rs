//! Which machine, and which boot of it, a saved run belongs to.

use serde::{Deserialize, Serialize};

/// An image often keeps its machine id, so the hypervisor's id for the machine counts too.
const MACHINE_FILES: [&str; 3] = ["/etc/machine-id", "/sys/class/dmi/id/product_uuid", "/sys/hypervisor/uuid"];

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Identity {
    machine: String,
    boot: String,
    /// A soft-reboot changes this and not `boot`.
    userspace: Option<String>,
}

impl Identity {
    pub fn current(userspace: Option<String>) -> Self {
        let read = |path| std::fs::read_to_string(path).unwrap_or_default().trim().to_lowercase();
        Self { machine: MACHINE_FILES.map(read).join(" "), boot: read("/proc/sys/kernel/random/boot_id"), userspace }
    }

    pub fn machine(&self) -> &str {
        &self.machine
    }

    pub fn is_same_machine(&self, other: &Self) -> bool {
        self.machine == other.machine
    }

    /// Not knowing is no reason to undo a drain.
    pub fn is_same_boot(&self, other: &Self) -> bool {
        self.boot == other.boot && self.userspace.as_ref().zip(other.userspace.as_ref()).is_none_or(|(a, b)| a == b)
    }
}
