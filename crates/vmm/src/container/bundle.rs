//! A container's `config.json`, in the format of the OCI runtime specification.

use dormouse_link::container::{ROLE, ROOT};
use rustix::process::{Resource, getrlimit};
use serde_json::{Value, json};

use super::mounts::{IDS, INIT_ROOT};
use crate::MachineSpec;

const SYSTEM_CALLS: &str = include_str!("system_calls.txt");
const CPU_PERIOD_MICROS: u64 = 100_000;
/// Init's, in its own user namespace. It keeps the last three from the workload.
const CAPABILITIES: &str = "CHOWN DAC_OVERRIDE FOWNER FSETID KILL SETGID SETUID SETPCAP SETFCAP NET_BIND_SERVICE \
    SYS_CHROOT AUDIT_WRITE SYS_ADMIN NET_ADMIN SYS_PTRACE";
/// The hardware's details, and the paths of other sandboxes' disks.
const HIDDEN: [&str; 3] = [
    "/sys/firmware",
    "/sys/devices/virtual/block",
    "/sys/devices/virtual/dmi",
];

pub fn config(spec: &MachineSpec, first_id: u32, cgroup: &str) -> Value {
    let capabilities: Vec<_> = CAPABILITIES
        .split_whitespace()
        .map(|name| format!("CAP_{name}"))
        .collect();
    let limits = crate::Limits::of_container(spec.cpus, spec.ram_mib);
    let ids = json!([{"containerID": 0, "hostID": first_id, "size": IDS}]);
    let files = getrlimit(Resource::Nofile)
        .maximum
        .unwrap_or(u64::MAX)
        .min(1 << 20);
    let mount = |kind, place, options: &[&str]| json!({"type": kind, "source": kind, "destination": place, "options": options});
    let sealed = ["ro", "nosuid", "noexec", "nodev"];
    let namespaces = ["user", "pid", "mount", "network", "ipc", "uts", "cgroup"]
        .map(|kind| json!({"type": kind}));
    json!({
        "ociVersion": "1.0.2",
        "root": {"path": INIT_ROOT, "readonly": true},
        "process": {
            "args": ["/init", ROLE, spec.ram_mib.to_string()],
            "cwd": "/",
            "user": {"uid": 0, "gid": 0},
            "capabilities": {"bounding": capabilities, "effective": capabilities, "permitted": capabilities},
            "rlimits": [
                {"type": "RLIMIT_NOFILE", "soft": files.min(65_536), "hard": files},
                // The host's handler would be given the dump.
                {"type": "RLIMIT_CORE", "soft": 0, "hard": 0},
            ],
        },
        "mounts": [
            mount("proc", "/proc", &sealed[1..]),
            mount("tmpfs", "/dev", &["nosuid", "mode=755", "size=1m"]),
            mount("sysfs", "/sys", &sealed),
            mount("cgroup", "/sys/fs/cgroup", &sealed),
        ],
        "linux": {
            "namespaces": namespaces,
            "uidMappings": ids,
            "gidMappings": ids,
            "cgroupsPath": cgroup,
            "resources": {
                // `swap` is for RAM and swap together.
                "memory": {"limit": limits.ram_mib << 20, "swap": limits.ram_mib << 20},
                "cpu": {"period": CPU_PERIOD_MICROS, "quota": limits.cpus * CPU_PERIOD_MICROS},
                "pids": {"limit": limits.threads},
                "devices": [{"allow": false, "access": "rwm"}],
            },
            "maskedPaths": HIDDEN,
            "seccomp": filter(),
        },
    })
}

/// Whatever is not listed fails as on a kernel that lacks it, from which programs know how to fall back.
fn filter() -> Value {
    let plain: Vec<_> = SYSTEM_CALLS
        .lines()
        .filter(|line| !line.starts_with('#'))
        .flat_map(str::split_whitespace)
        .collect();
    let when = |names: &[&str], test: Value| json!({"names": names, "action": "SCMP_ACT_ALLOW", "args": [test]});
    let mut rules = vec![
        json!({"names": plain, "action": "SCMP_ACT_ALLOW"}),
        // In a user namespace of its own, anyone would have the capabilities that the workload is denied.
        when(
            &["clone", "unshare"],
            json!({"index": 0, "op": "SCMP_CMP_MASKED_EQ", "value": libc::CLONE_NEWUSER, "valueTwo": 0}),
        ),
    ];
    // Other families are rarely used code, and vsock belongs to no network namespace.
    for family in [
        libc::AF_UNIX,
        libc::AF_INET,
        libc::AF_INET6,
        libc::AF_NETLINK,
    ] {
        rules.push(when(
            &["socket", "socketpair"],
            json!({"index": 0, "op": "SCMP_CMP_EQ", "value": family}),
        ));
    }
    json!({"defaultAction": "SCMP_ACT_ERRNO", "defaultErrnoRet": libc::ENOSYS, "syscalls": rules})
}

/// The namespaces and mounts of `runc spec`, with no limit, filter or user namespace.
pub fn bare(argv: &[&str]) -> Value {
    let mount = |kind, place| json!({"type": kind, "source": kind, "destination": place});
    let namespaces = ["pid", "mount", "network", "ipc", "uts"].map(|kind| json!({"type": kind}));
    let mounts = [
        ("proc", "/proc"),
        ("tmpfs", "/dev"),
        ("devpts", "/dev/pts"),
        ("sysfs", "/sys"),
        ("cgroup", "/sys/fs/cgroup"),
    ];
    json!({
        "ociVersion": "1.0.2",
        "root": {"path": format!("{INIT_ROOT}{ROOT}")},
        "process": {
            "args": argv,
            "cwd": "/",
            "user": {"uid": 0, "gid": 0},
        },
        "mounts": mounts.map(|(kind, place)| mount(kind, place)),
        "linux": {"namespaces": namespaces},
    })
}
