//! The calls of Firecracker's API that configure a new machine and boot it.

use serde_json::{Value, json};

use super::{INITRAMFS, KERNEL, VSOCK_SOCKET};
use crate::folder::OUT;
use crate::spec::{Drive, KERNEL_ARGUMENTS, MachineSpec, SaveRam};

const GUEST_CID: u32 = 3;

const OWN_KERNEL_ARGUMENTS: &[&str] = &[
    // On x86-64 a reset through the keyboard controller is what ends Firecracker. Its console is an
    // 8250 on arm64 too.
    "console=ttyS0 reboot=k pci=off swiotlb=noforce",
    // This driver would run ACPI's interpreter at every wake to say that there has been one, which
    // init knows.
    "initcall_blacklist=ged_driver_init",
    dormouse_link::VSOCK_ARGUMENT,
    dormouse_link::RETRY_WRITES_ARGUMENT,
];

/// One `PUT` request.
pub struct Call {
    pub path: String,
    pub body: Value,
}

fn put(path: &str, body: Value) -> Call {
    let path = path.to_owned();
    Call { path, body }
}

/// All the calls, in the order in which they are to be made.
pub fn calls(spec: &MachineSpec, save: SaveRam) -> Vec<Call> {
    let machine = json!({
        "vcpu_count": spec.cpus,
        "mem_size_mib": spec.ram_mib,
        "track_dirty_pages": save == SaveRam::Changed,
    });
    let arguments = [KERNEL_ARGUMENTS, OWN_KERNEL_ARGUMENTS].concat().join(" ");
    let source = json!({
        "kernel_image_path": KERNEL,
        "initrd_path": INITRAMFS,
        "boot_args": arguments,
    });
    let vsock = json!({"guest_cid": GUEST_CID, "uds_path": format!("{OUT}/{VSOCK_SOCKET}")});
    // RAM that the guest frees goes back to the host, and so is not saved. The balloon itself is
    // never inflated.
    let balloon = json!({"amount_mib": 0, "deflate_on_oom": false, "free_page_reporting": true});

    let mut calls = vec![put("/machine-config", machine), put("/boot-source", source)];
    for (index, drive) in spec.drives.iter().enumerate() {
        calls.push(add_drive(index, drive));
    }
    calls.push(put("/vsock", vsock));
    calls.push(put("/balloon", balloon));
    calls.push(put("/actions", json!({"action_type": "InstanceStart"})));
    calls
}

fn add_drive(index: usize, drive: &Drive) -> Call {
    let id = format!("drive{index}");
    // `Unsafe`, which is the default, ignores a guest's flush.
    let cache_type = if drive.writable {
        "Writeback"
    } else {
        "Unsafe"
    };
    let body = json!({
        "drive_id": id,
        "path_on_host": drive.file,
        "is_root_device": false,
        "is_read_only": !drive.writable,
        "cache_type": cache_type,
    });
    put(&format!("/drives/{id}"), body)
}
