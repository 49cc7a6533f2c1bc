//! The driver, and the GPUs' number, memory and health.

use std::collections::HashSet;

use super::machine::field;
use super::{Checked, Machine, Outcome, Unchecked, size};

/// Each major version of CUDA, and the first driver that runs it.
const FIRST_DRIVERS: [(u32, u32); 3] = [(11, 450), (12, 525), (13, 580)];
/// Current PyTorch and NCCL builds use nothing older.
const USUAL_CUDA: u32 = 12;

pub fn driver(machine: &Machine) -> Outcome {
    // The library's answer comes first: a compatibility package can be newer than the kernel's module.
    let (name, supported) = match &machine.driver {
        Ok(driver) => ("the driver".to_owned(), driver.cuda_version / 1000),
        Err(_) => {
            let text = machine.read("proc/driver/nvidia/version")?;
            let mut words = text.lines().next().unwrap_or_default().split_whitespace();
            let release = words.find_map(|word| word.split_once('.')?.0.parse::<u32>().ok());
            let release = release
                .ok_or_else(|| Unchecked("proc/driver/nvidia/version gives no version".into()))?;
            let newest = FIRST_DRIVERS.iter().rfind(|(_, first)| release >= *first);
            (format!("driver {release}"), newest.map_or(10, |(cuda, _)| *cuda))
        }
    };
    let mut checked = Checked::new(format!("{name} runs CUDA up to {supported}.x"));
    for library in &machine.libraries {
        if let Some(needed) = library.cuda_major.filter(|&needed| needed > supported) {
            checked.error(format!("{}, but {} needs CUDA {needed}", checked.seen, library.name));
        }
    }
    if supported < USUAL_CUDA
        && machine.libraries.iter().all(|library| library.cuda_major.is_none())
    {
        checked.warn(format!(
            "{}, but current libraries need CUDA {USUAL_CUDA} or later",
            checked.seen
        ));
    }
    Ok(checked)
}

pub fn health(machine: &Machine) -> Outcome {
    let mut checked = Checked::new("no GPU reports an uncorrected error");
    for gpu in machine.pci_gpus().iter().flatten() {
        // A device that no longer answers reads as all ones.
        if machine
            .read(&format!("{}/revision", gpu.folder))
            .is_ok_and(|revision| revision == "0xff")
        {
            checked.error(format!("GPU {} has fallen off the bus", gpu.address));
        }
        let fatal = machine.read(&format!("{}/aer_dev_fatal", gpu.folder)).unwrap_or_default();
        if let Some(count) = field(&fatal, "TOTAL_ERR_FATAL").filter(|count| *count != "0") {
            checked.error(format!("GPU {} has had fatal PCIe errors ({count})", gpu.address));
        }
    }
    for (index, gpu) in machine.driver.iter().flat_map(|driver| &driver.gpus).enumerate() {
        match gpu.as_ref().map(|gpu| gpu.uncorrected_errors) {
            Err(why) => checked.error(format!("GPU {index} cannot be used: {why}")),
            Ok(Some(count @ 1..)) => {
                checked.error(format!("GPU {index} has had uncorrectable ECC errors ({count})"))
            }
            Ok(_) => {}
        }
    }
    if checked.problems.is_empty() {
        machine.driver()?;
        if let Some((index, _)) = machine.gpus().find(|(_, gpu)| gpu.uncorrected_errors.is_none()) {
            return Err(Unchecked(format!("nvidia-smi gives no ECC count for GPU {index}")));
        }
    }
    Ok(checked)
}

pub fn enough(machine: &Machine) -> Outcome {
    let mut checked = Checked::new("");
    let visible: Option<Vec<_>> = machine
        .variable("CUDA_VISIBLE_DEVICES")
        .map(|list| list.split(',').map(str::trim).collect());
    let mut seen = HashSet::new();
    if let Some(twice) = visible.iter().flatten().find(|device| !seen.insert(**device)) {
        checked.error(format!("CUDA_VISIBLE_DEVICES lists GPU {twice} twice"));
        return Ok(checked);
    }
    let count = match &machine.driver {
        Ok(_) => machine.gpus().map(|(_, gpu)| gpu.uuid).collect::<HashSet<_>>().len(),
        Err(why) => match machine.pci_gpus()?.len() {
            0 => return Err(Unchecked(why.clone())),
            present => present.min(visible.map_or(usize::MAX, |list| list.len())),
        },
    };
    let ranks = machine.variable("LOCAL_WORLD_SIZE").and_then(|ranks| ranks.parse::<usize>().ok());
    let ranks = ranks.ok_or_else(|| {
        Unchecked(format!(
            "LOCAL_WORLD_SIZE gives no number of ranks to hold against the GPUs ({count})"
        ))
    })?;
    checked.seen = format!("LOCAL_WORLD_SIZE is {ranks}, and the visible GPUs number {count}");
    if ranks > count {
        checked.error(format!(
            "{}; ringfence lets ranks share a GPU, but NCCL does not",
            checked.seen
        ));
    }
    Ok(checked)
}

pub fn memory(machine: &Machine) -> Outcome {
    machine.driver()?;
    let mut checked = Checked::new("no other process holds much of any GPU's memory");
    // The driver and this process's own context take some.
    const OWN_BYTES: u64 = 2 << 30;
    for (index, gpu) in machine.gpus() {
        if gpu.total_bytes.saturating_sub(gpu.free_bytes) > OWN_BYTES.max(gpu.total_bytes / 10) {
            checked.warn(format!(
                "GPU {index} has only {} of {} free before the job",
                size(gpu.free_bytes),
                size(gpu.total_bytes)
            ));
        }
    }
    Ok(checked)
}
