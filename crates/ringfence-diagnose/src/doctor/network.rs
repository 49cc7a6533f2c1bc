//! Interfaces, the host's name, the meeting port and RDMA links.

use super::{Checked, Machine, Outcome, Unchecked};
use crate::rules::wrong_interface::is_local_interface;

const INTERFACES: &str = "sys/class/net";
const RDMA_DEVICES: &str = "sys/class/infiniband";
const TORCHRUN_PORT: u16 = 29500;
const LISTENING: &str = "0A";

struct Interface {
    name: String,
    is_down: bool,
    is_physical: bool,
    /// Only an interface with an address has a route, and NCCL takes no other.
    is_routed: bool,
    is_default: bool,
}

/// In the kernel's order, which is the order in which NCCL considers them.
fn list(machine: &Machine) -> Result<Vec<Interface>, Unchecked> {
    let routes = machine.read("proc/net/route").ok();
    let routes: Option<Vec<Vec<_>>> = routes
        .as_ref()
        .map(|text| text.lines().map(|line| line.split_whitespace().collect()).collect());
    let mut names = machine.list(INTERFACES)?;
    names.retain(|name| name != "bonding_masters");
    names.sort_by_cached_key(|name| machine.number(&format!("{INTERFACES}/{name}/ifindex")));
    let describe = |name: String| {
        let own = || routes.iter().flatten().filter(|route| route.first() == Some(&name.as_str()));
        let state = machine.read(&format!("{INTERFACES}/{name}/operstate"));
        Interface {
            is_down: state.is_ok_and(|state| state.ends_with("down")),
            is_physical: machine.has(&format!("{INTERFACES}/{name}/device")),
            is_routed: routes.is_none() || own().next().is_some(),
            is_default: own().any(|route| route.get(1) == Some(&"00000000")),
            name,
        }
    };
    Ok(names.into_iter().map(describe).collect())
}

/// NCCL's syntax: prefixes, or whole names after `=`, and all but these after `^`.
fn selects(choice: &str, name: &str) -> bool {
    let list = choice.strip_prefix('^');
    let is_excluding = list.is_some();
    let list = list.unwrap_or(choice);
    let is_listed = match list.strip_prefix('=') {
        Some(names) => names.split(',').any(|listed| listed == name),
        None => list.split(',').any(|prefix| !prefix.is_empty() && name.starts_with(prefix)),
    };
    is_listed != is_excluding
}

pub fn interfaces(machine: &Machine) -> Outcome {
    let all = list(machine)?;
    let names = all.iter().map(|interface| interface.name.as_str()).collect::<Vec<_>>().join(", ");
    let mut checked = Checked::new("");
    // Gloo needs each of its names whole.
    let gloo = machine.variable("GLOO_SOCKET_IFNAME").into_iter().flat_map(|list| list.split(','));
    let gloo = gloo.map(|name| ("GLOO_SOCKET_IFNAME", name, format!("={name}")));
    let read = |variable, choice: fn(&str) -> String| {
        machine.variable(variable).map(|value| (variable, value, choice(value)))
    };
    // Unlike NCCL, ringfence allows spaces around a name.
    let others = [
        read("NCCL_SOCKET_IFNAME", str::to_owned),
        read("RINGFENCE_IFNAME", |value| value.replace(' ', "")),
    ];
    for (variable, value, choice) in others.into_iter().flatten().chain(gloo) {
        let chosen: Vec<_> =
            all.iter().filter(|interface| selects(&choice, &interface.name)).collect();
        if chosen.is_empty() {
            checked.error(format!("{variable} names {value}, but the interfaces are {names}"));
        } else if chosen.iter().all(|interface| interface.is_down) {
            checked.error(format!("{variable} names {value}, which is down"));
        }
    }

    let choice = machine.variable("NCCL_SOCKET_IFNAME");
    let usable = || all.iter().filter(|interface| !interface.is_down && interface.is_routed);
    let mut tries =
        choice.map_or(vec!["ib", "^docker,lo", "docker"], |choice| vec![choice]).into_iter();
    let Some(first) =
        tries.find_map(|choice| usable().find(|interface| selects(choice, &interface.name)))
    else {
        checked.seen = "NCCL has no routed interface to use, which serves for one host only".into();
        return Ok(checked);
    };
    checked.seen = format!("NCCL will advertise {}", first.name);
    let was_meant = choice.is_some_and(|choice| !choice.starts_with('^'));
    if is_local_interface(&first.name) && !first.is_default && !first.is_physical && !was_meant {
        checked
            .warn(format!("{}, a virtual interface that other hosts cannot reach", checked.seen));
    }
    Ok(checked)
}

pub fn host_name(machine: &Machine) -> Outcome {
    if machine.variable("GLOO_SOCKET_IFNAME").is_some() {
        return Ok(Checked::new("Gloo will use GLOO_SOCKET_IFNAME, and not the host's name"));
    }
    let host = machine
        .read("proc/sys/kernel/hostname")
        .or_else(|why| machine.read("etc/hostname").map_err(|_| why))?;
    let mut checked = Checked::new(format!("etc/hosts does not give {host} a loopback address"));
    let hosts = machine.read("etc/hosts")?;
    let address = hosts.lines().find_map(|line| {
        let mut words = line.split('#').next()?.split_whitespace();
        words.next().filter(|_| words.any(|name| name.eq_ignore_ascii_case(&host)))
    });
    if let Some(address) =
        address.filter(|address| address.starts_with("127.") || *address == "::1")
    {
        checked.warn(format!("etc/hosts gives {host} the address {address}, which Gloo will advertise; that serves for one host only"));
    }
    Ok(checked)
}

pub fn port(machine: &Machine) -> Outcome {
    if machine.variable("TORCHELASTIC_USE_AGENT_STORE") == Some("True") {
        return Ok(Checked::new("MASTER_PORT belongs to this job's own launcher"));
    }
    let chosen = machine.variable("MASTER_PORT");
    let port = chosen.map_or(Ok(TORCHRUN_PORT), str::parse::<u16>);
    let port = port.map_err(|_| {
        Unchecked(format!("MASTER_PORT={} is not a port", chosen.unwrap_or_default()))
    })?;
    let tables = match ["proc/net/tcp", "proc/net/tcp6"].map(|path| machine.read(path)) {
        [Err(why), Err(_)] => return Err(why),
        tables => tables,
    };
    let suffix = format!(":{port:04X}");
    let is_taken = tables.iter().flatten().flat_map(|table| table.lines()).any(|line| {
        matches!(line.split_whitespace().take(4).collect::<Vec<_>>()[..], [_, local, _, LISTENING] if local.ends_with(&suffix))
    });
    let mut checked = Checked::new(format!("port {port} is free"));
    match chosen {
        _ if !is_taken => {}
        Some(_) => checked.error(format!("another process listens on MASTER_PORT, {port}")),
        None => checked.warn(format!("another process listens on {port}, torchrun's default port")),
    }
    Ok(checked)
}

pub fn rdma_devices(machine: &Machine) -> Result<Vec<String>, Unchecked> {
    // Without the driver there is no such class, but a partial copy lacks it too.
    if machine.is_live() && machine.has("sys/class") && !machine.has(RDMA_DEVICES) {
        return Ok(Vec::new());
    }
    machine.list(RDMA_DEVICES)
}

pub fn links(machine: &Machine) -> Outcome {
    let mut checked = Checked::new("there are no RDMA ports");
    let (mut active, mut down) = (0, Vec::new());
    for device in rdma_devices(machine)? {
        for port in machine.list(&format!("{RDMA_DEVICES}/{device}/ports"))? {
            let folder = format!("{RDMA_DEVICES}/{device}/ports/{port}");
            let state = machine.read(&format!("{folder}/state"))?;
            if state.ends_with("ACTIVE") {
                active += 1;
                checked.seen = format!("every RDMA port is active ({active} in all)");
            } else {
                down.push(format!("RDMA port {device}:{port} is not active (state {state})"));
            }
            if let Some(times @ 1..) = machine.number(&format!("{folder}/counters/link_downed")) {
                checked.warn(format!("the link of RDMA port {device}:{port} has gone down before (link_downed is {times})"));
            }
        }
    }
    // Hosts often have spare ports with no cable.
    for message in down {
        if active == 0 { checked.error(message) } else { checked.warn(message) }
    }
    Ok(checked)
}
