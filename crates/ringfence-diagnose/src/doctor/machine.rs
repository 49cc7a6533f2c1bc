//! What the checks may look at: files under a root, the job's variables, and what a driver said.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};

use super::{Architecture, Library, Unchecked};

/// `proc/net/tcp` on a busy host is the longest file that a check reads.
const MOST_FILE_BYTES: u64 = 64 << 20;

pub struct Machine {
    root: PathBuf,
    is_live: bool,
    variables: HashMap<String, String>,
    /// Or why there is none to ask.
    pub driver: Result<Driver, String>,
    pub libraries: Vec<Library>,
    /// What the libraries must run on, in place of the driver's GPUs.
    pub architectures: Vec<Architecture>,
}

pub struct Driver {
    /// The newest CUDA that it supports, as 12080 for 12.8.
    pub cuda_version: u32,
    /// The visible GPUs, or why each could not be opened.
    pub gpus: Vec<Result<Gpu, String>>,
}

pub struct Gpu {
    pub uuid: [u8; 16],
    pub architecture: Architecture,
    pub free_bytes: u64,
    pub total_bytes: u64,
    /// Since the driver loaded, where the GPU counts them.
    pub uncorrected_errors: Option<u64>,
}

impl Machine {
    /// This machine, for a job with these environment variables.
    pub fn live(variables: HashMap<String, String>, driver: Result<Driver, String>) -> Self {
        Self { is_live: true, driver, ..Self::copied(Path::new("/"), variables) }
    }

    /// The machine whose `proc/` and `sys/` were copied to `root`.
    pub fn copied(root: &Path, variables: HashMap<String, String>) -> Self {
        Self {
            root: root.into(),
            is_live: false,
            variables,
            driver: Err("a copied tree has no driver to ask".into()),
            libraries: Vec::new(),
            architectures: Vec::new(),
        }
    }

    pub(super) fn is_live(&self) -> bool {
        self.is_live
    }

    pub(super) fn variable(&self, name: &str) -> Option<&str> {
        self.variables.get(name).map(|value| value.trim()).filter(|value| !value.is_empty())
    }

    pub(super) fn driver(&self) -> Result<&Driver, Unchecked> {
        self.driver.as_ref().map_err(|why| Unchecked(why.clone()))
    }

    /// The GPUs that opened, each with its number.
    pub(super) fn gpus(&self) -> impl Iterator<Item = (usize, &Gpu)> {
        let all = self.driver.iter().flat_map(|driver| &driver.gpus).enumerate();
        all.filter_map(|(index, gpu)| Some((index, gpu.as_ref().ok()?)))
    }

    pub(super) fn targets(&self) -> Vec<Architecture> {
        let mut targets = self.architectures.clone();
        if targets.is_empty() {
            targets.extend(self.gpus().map(|(_, gpu)| gpu.architecture));
        }
        targets.sort();
        targets.dedup();
        targets
    }

    pub(super) fn has(&self, path: &str) -> bool {
        // A copy keeps sysfs's links, and perhaps not what they point to.
        self.root.join(path).symlink_metadata().is_ok()
    }

    /// A file's text, trimmed.
    pub(super) fn read(&self, path: &str) -> Result<String, Unchecked> {
        let (full, mut bytes) = (self.root.join(path), Vec::new());
        let read = fs::metadata(&full).and_then(|metadata| match metadata.is_file() {
            true => File::open(&full)?.take(MOST_FILE_BYTES).read_to_end(&mut bytes),
            false => Err(std::io::Error::other("not a plain file")),
        });
        read.map_err(|error| Unchecked(format!("cannot read {path}: {error}")))?;
        Ok(String::from_utf8_lossy(&bytes)
            .trim_matches(|c: char| c.is_whitespace() || "\0\u{feff}".contains(c))
            .into())
    }

    pub(super) fn number(&self, path: &str) -> Option<u64> {
        self.read(path).ok()?.parse().ok()
    }

    /// The names in a folder, in order.
    pub(super) fn list(&self, path: &str) -> Result<Vec<String>, Unchecked> {
        let entries = fs::read_dir(self.root.join(path))
            .map_err(|error| Unchecked(format!("cannot read {path}: {error}")))?;
        let mut names: Vec<_> = entries
            .flatten()
            .map(|entry| entry.file_name().to_string_lossy().into_owned())
            .collect();
        names.sort();
        Ok(names)
    }

    /// The sysfs folders of NVIDIA's GPUs, which are its display controllers.
    pub(super) fn pci_gpus(&self) -> Result<Vec<PciDevice>, Unchecked> {
        let mut gpus = Vec::new();
        for address in self.list("sys/bus/pci/devices")? {
            let folder = format!("sys/bus/pci/devices/{address}");
            if self.read(&format!("{folder}/vendor"))? == "0x10de"
                && self.read(&format!("{folder}/class"))?.starts_with("0x03")
            {
                gpus.push(PciDevice { address, folder });
            }
        }
        Ok(gpus)
    }
}

pub(super) struct PciDevice {
    pub address: String,
    pub folder: String,
}

/// The first word after `key` on the line that starts with it.
pub(super) fn field<'t>(text: &'t str, key: &str) -> Option<&'t str> {
    text.lines().find_map(|line| line.strip_prefix(key)?.split_whitespace().next())
}
