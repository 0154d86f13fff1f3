//! A container's `config.json`, in the format of the OCI runtime specification.

use dormouse_link::container::{ROLE, ROOT};
use rustix::process::{Resource, getrlimit};
use serde_json::{Value, json};

use super::mounts::{IDS, INIT_ROOT};
use crate::cgroup::{CPU_PERIOD_MICROS, Limits};
use crate::spec::MachineSpec;

const SYSTEM_CALLS: &str = include_str!("system_calls.txt");
/// Init's capabilities, in its own user namespace. It keeps the last three from the workload.
const CAPABILITIES: [&str; 15] = [
    "CAP_CHOWN",
    "CAP_DAC_OVERRIDE",
    "CAP_FOWNER",
    "CAP_FSETID",
    "CAP_KILL",
    "CAP_SETGID",
    "CAP_SETUID",
    "CAP_SETPCAP",
    "CAP_SETFCAP",
    "CAP_NET_BIND_SERVICE",
    "CAP_SYS_CHROOT",
    "CAP_AUDIT_WRITE",
    "CAP_SYS_ADMIN",
    "CAP_NET_ADMIN",
    "CAP_SYS_PTRACE",
];
/// These show the hardware's details, and the paths of other sandboxes' disks.
const MASKED_PATHS: [&str; 3] = [
    "/sys/firmware",
    "/sys/devices/virtual/block",
    "/sys/devices/virtual/dmi",
];
/// The families of sockets that a container may make. Others are rarely used code, and vsock
/// belongs to no network namespace.
const SOCKET_FAMILIES: [i32; 4] = [
    libc::AF_UNIX,
    libc::AF_INET,
    libc::AF_INET6,
    libc::AF_NETLINK,
];

/// The configuration of a sandbox's container, whose root is the host's user `first_id`.
pub fn config(spec: &MachineSpec, first_id: u32, cgroup: &str) -> Value {
    let id_mappings = json!([{"containerID": 0, "hostID": first_id, "size": IDS}]);
    let namespaces = ["user", "pid", "mount", "network", "ipc", "uts", "cgroup"].map(namespace);
    let read_only = ["ro", "nosuid", "noexec", "nodev"];
    json!({
        "ociVersion": "1.0.2",
        "root": {"path": INIT_ROOT, "readonly": true},
        "process": init_process(spec),
        "mounts": [
            mount_with("proc", "/proc", &["nosuid", "noexec", "nodev"]),
            mount_with("tmpfs", "/dev", &["nosuid", "mode=755", "size=1m"]),
            mount_with("sysfs", "/sys", &read_only),
            mount_with("cgroup", "/sys/fs/cgroup", &read_only),
        ],
        "linux": {
            "namespaces": namespaces,
            "uidMappings": id_mappings,
            "gidMappings": id_mappings,
            "cgroupsPath": cgroup,
            "resources": resources(Limits::of_container(spec.cpus, spec.ram_mib)),
            "maskedPaths": MASKED_PATHS,
            "seccomp": seccomp_filter(),
        },
    })
}

fn init_process(spec: &MachineSpec) -> Value {
    let our_max_files = getrlimit(Resource::Nofile).maximum.unwrap_or(u64::MAX);
    let max_files = our_max_files.min(1 << 20);
    // Each user may have one task for each MiB of RAM.
    let tasks_per_user = spec.ram_mib.to_string();
    json!({
        "args": ["/init", ROLE, tasks_per_user],
        "cwd": "/",
        "user": {"uid": 0, "gid": 0},
        "capabilities": {
            "bounding": CAPABILITIES,
            "effective": CAPABILITIES,
            "permitted": CAPABILITIES,
        },
        "rlimits": [
            {"type": "RLIMIT_NOFILE", "soft": max_files.min(65_536), "hard": max_files},
            // The host's handler would be given the dump.
            {"type": "RLIMIT_CORE", "soft": 0, "hard": 0},
        ],
    })
}

fn resources(limits: Limits) -> Value {
    let ram_bytes = limits.ram_mib << 20;
    json!({
        // `swap` is for RAM and swap together.
        "memory": {"limit": ram_bytes, "swap": ram_bytes},
        "cpu": {"period": CPU_PERIOD_MICROS, "quota": limits.cpus * CPU_PERIOD_MICROS},
        "pids": {"limit": limits.threads},
        "devices": [{"allow": false, "access": "rwm"}],
    })
}

/// Whatever is not listed fails as on a kernel that lacks it, from which programs know how to fall
/// back.
fn seccomp_filter() -> Value {
    let always_allowed: Vec<_> = SYSTEM_CALLS
        .lines()
        .filter(|line| !line.starts_with('#'))
        .flat_map(str::split_whitespace)
        .collect();
    let mut rules = vec![json!({"names": always_allowed, "action": "SCMP_ACT_ALLOW"})];

    // In a user namespace of its own, anyone would have the capabilities that the workload is
    // denied.
    let makes_no_user_namespace = json!({
        "index": 0,
        "op": "SCMP_CMP_MASKED_EQ",
        "value": libc::CLONE_NEWUSER,
        "valueTwo": 0,
    });
    rules.push(allow_if(&["clone", "unshare"], makes_no_user_namespace));

    for family in SOCKET_FAMILIES {
        let is_of_family = json!({"index": 0, "op": "SCMP_CMP_EQ", "value": family});
        rules.push(allow_if(&["socket", "socketpair"], is_of_family));
    }
    json!({"defaultAction": "SCMP_ACT_ERRNO", "defaultErrnoRet": libc::ENOSYS, "syscalls": rules})
}

fn allow_if(system_calls: &[&str], condition: Value) -> Value {
    json!({"names": system_calls, "action": "SCMP_ACT_ALLOW", "args": [condition]})
}

/// A benchmark's baseline: the namespaces and mounts of `runc spec`, with no limit, filter or user
/// namespace.
pub fn bare_config(argv: &[&str]) -> Value {
    let namespaces = ["pid", "mount", "network", "ipc", "uts"].map(namespace);
    json!({
        "ociVersion": "1.0.2",
        "root": {"path": format!("{INIT_ROOT}{ROOT}")},
        "process": {
            "args": argv,
            "cwd": "/",
            "user": {"uid": 0, "gid": 0},
        },
        "mounts": [
            mount("proc", "/proc"),
            mount("tmpfs", "/dev"),
            mount("devpts", "/dev/pts"),
            mount("sysfs", "/sys"),
            mount("cgroup", "/sys/fs/cgroup"),
        ],
        "linux": {"namespaces": namespaces},
    })
}

fn namespace(kind: &str) -> Value {
    json!({"type": kind})
}

fn mount(kind: &str, destination: &str) -> Value {
    json!({"type": kind, "source": kind, "destination": destination})
}

fn mount_with(kind: &str, destination: &str, options: &[&str]) -> Value {
    json!({"type": kind, "source": kind, "destination": destination, "options": options})
}
