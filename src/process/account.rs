//! Another user, for a program to run as.

use std::ffi::CString;

use anyhow::{Context, Result, ensure};
use nix::errno::Errno;
#[cfg(not(any(target_arch = "arm", target_arch = "x86")))]
use nix::libc::{SYS_setgid, SYS_setgroups, SYS_setuid};
#[cfg(any(target_arch = "arm", target_arch = "x86"))]
use nix::libc::{SYS_setgid32 as SYS_setgid, SYS_setgroups32 as SYS_setgroups, SYS_setuid32 as SYS_setuid};
use nix::libc::{gid_t, syscall};
use nix::unistd::{Gid, User, geteuid, getgrouplist};

pub struct Account {
    user: User,
    groups: Vec<gid_t>,
}

impl Account {
    /// `None` for the user that we are already.
    pub fn of(user: User) -> Result<Option<Self>> {
        if user.uid == geteuid() {
            return Ok(None);
        }
        ensure!(geteuid().is_root(), "only root can run a command as {}", user.name);
        let groups = getgrouplist(&CString::new(user.name.as_str())?, user.gid)
            .with_context(|| format!("cannot list the groups of {}", user.name))?;
        Ok(Some(Self { user, groups: groups.into_iter().map(Gid::as_raw).collect() }))
    }

    /// For a child before its `exec`. libc's own functions would wait for threads that only the parent has.
    pub(super) fn assume(&self) -> nix::Result<()> {
        // SAFETY: the kernel only reads the list, which has this length.
        unsafe {
            Errno::result(syscall(SYS_setgroups, self.groups.len(), self.groups.as_ptr()))?;
            Errno::result(syscall(SYS_setgid, self.user.gid.as_raw()))?;
            Errno::result(syscall(SYS_setuid, self.user.uid.as_raw())).map(drop)
        }
    }
}
