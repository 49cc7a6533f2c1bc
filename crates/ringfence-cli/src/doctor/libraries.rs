//! Finds the NCCL and PyTorch libraries that a job started from this shell would load.

use std::env;
use std::path::{Path, PathBuf};

const NCCL: &str = "libnccl.so.2";
const TORCH: &str = "torch/lib/libtorch_cuda.so";
const SYSTEM_FOLDERS: [&str; 6] = [
    "/usr/local/cuda/lib64",
    "/usr/local/lib",
    "/usr/lib/x86_64-linux-gnu",
    "/usr/lib/aarch64-linux-gnu",
    "/usr/lib64",
    "/usr/lib",
];

pub fn that_would_load() -> Vec<PathBuf> {
    let prefixes = python_prefixes();
    let packages: Vec<_> = prefixes.iter().flat_map(|prefix| package_folders(prefix)).collect();
    let torch = packages.iter().map(|folder| folder.join(TORCH)).find(|path| path.is_file());

    let preloaded = env::var("LD_PRELOAD").unwrap_or_default();
    let preloaded =
        preloaded.split([':', ' ']).filter(|path| path.contains("libnccl.so")).map(PathBuf::from);
    // PyTorch's RPATH puts the wheel's copy before LD_LIBRARY_PATH.
    let folders = (packages.iter().map(|folder| folder.join("nvidia/nccl/lib")))
        .chain(listed_in("LD_LIBRARY_PATH"))
        .chain(prefixes.iter().map(|prefix| prefix.join("lib")))
        .chain(SYSTEM_FOLDERS.map(PathBuf::from));
    let nccl = preloaded.chain(folders.map(|folder| folder.join(NCCL))).find(|path| path.is_file());
    nccl.into_iter().chain(torch).collect()
}

fn listed_in(variable: &str) -> Vec<PathBuf> {
    env::var_os(variable).map(|list| env::split_paths(&list).collect()).unwrap_or_default()
}

/// Where the `python3` on PATH keeps its packages. Nothing is run to find out.
fn python_prefixes() -> Vec<PathBuf> {
    let python = listed_in("PATH").into_iter().find(|folder| folder.join("python3").is_file());
    let Some(prefix) = python.as_deref().and_then(Path::parent) else { return Vec::new() };
    if prefix.join("pyvenv.cfg").is_file() {
        return vec![prefix.into()];
    }
    let user = env::home_dir().map(|home| home.join(".local"));
    user.into_iter().chain([prefix.join("local"), prefix.into()]).collect()
}

fn package_folders(prefix: &Path) -> Vec<PathBuf> {
    let entries = prefix.join("lib").read_dir().into_iter().flatten().flatten();
    let pythons =
        entries.filter(|entry| entry.file_name().to_string_lossy().starts_with("python3"));
    pythons
        .flat_map(|python| ["site-packages", "dist-packages"].map(|name| python.path().join(name)))
        .collect()
}
