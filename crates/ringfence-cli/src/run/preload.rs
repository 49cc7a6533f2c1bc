//! Finds the NCCL library that was built or installed with this command.

use std::ffi::OsString;
use std::fs::File;
use std::os::fd::IntoRawFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use crate::outcome::Stop;

/// A value for `LD_PRELOAD`: our library, then whatever the user preloads.
pub fn list_with_our_nccl() -> Result<OsString, Stop> {
    let command = std::env::current_exe()?;
    // Where cargo builds it, and where the Python package installs it.
    let places = ["libnccl.so", "../lib/ringfence/libnccl.so.2"];
    let library = places.iter().find_map(|place| command.with_file_name(place).canonicalize().ok());
    let library = library.ok_or_else(|| {
        Stop::usage(format!(
            "--nccl needs libnccl.so in the folder of {command:?}; `cargo build --release` and \
             the Python package provide it, but `cargo install` does not"
        ))
    })?;
    let mut list = loadable_name(&library)?;
    if let Some(others) = std::env::var_os("LD_PRELOAD").filter(|others| !others.is_empty()) {
        list.push(":");
        list.push(others);
    }
    Ok(list)
}

/// The loader splits its list at spaces and colons, and has no escape for them. Such a path is
/// named through a descriptor that this process, which outlives the ranks, keeps open.
fn loadable_name(library: &Path) -> Result<OsString, Stop> {
    if !library.as_os_str().as_bytes().iter().any(|byte| b" :$".contains(byte)) {
        return Ok(library.into());
    }
    let descriptor = File::open(library)?.into_raw_fd();
    Ok(format!("/proc/{}/fd/{descriptor}", std::process::id()).into())
}
