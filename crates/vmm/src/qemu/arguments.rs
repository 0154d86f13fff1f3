//! QEMU's command line, and the guest kernel's.

use std::ffi::OsString;

use super::board::Board;
use super::{Acceleration, CONSOLE, LINK, MONITOR, SPARE};
use crate::ram::BASE;
use crate::{KERNEL_ARGUMENTS, MachineSpec};

/// Changes with the machine and its devices, which a snapshot must find as it left them.
pub const LAYOUT: u32 = 1;

pub fn machine(spec: &MachineSpec, acceleration: Acceleration) -> Vec<OsString> {
    let board = Board::of_guest();
    let (accel, cpu) = match acceleration {
        Acceleration::Kvm => ("kvm", "host"),
        Acceleration::Emulation => ("tcg,tb-size=256", board.emulated_cpu),
    };
    let options = [
        // A device state that is saved without RAM has neither a description nor a configuration.
        (
            "-machine",
            &*format!("{},suppress-vmdesc=on", board.machine),
        ),
        // The host could otherwise merge equal pages of different users' guests, and their timing would show it.
        ("-machine", "mem-merge=off"),
        ("-global", "migration.send-configuration=off"),
        ("-accel", accel),
        ("-cpu", cpu),
        ("-smp", &spec.cpus.to_string()),
        ("-m", &spec.ram_mib.to_string()),
        ("-display", "none"),
        (
            "-sandbox",
            "on,obsolete=deny,elevateprivileges=deny,spawn=deny,resourcecontrol=deny",
        ),
    ];
    let flags = ["-nodefaults", "-no-user-config", "-no-reboot"];
    options
        .into_iter()
        .flat_map(<[_; 2]>::from)
        .chain(flags)
        .map(OsString::from)
        .collect()
}

pub fn kernel(spec: &MachineSpec, acceleration: Acceleration) -> Vec<OsString> {
    let board = Board::of_guest();
    let mut arguments = format!("{} {}", board.kernel_arguments, KERNEL_ARGUMENTS.join(" "));
    if acceleration == Acceleration::Emulation {
        // An emulated CPU does not speculate, so there is nothing to mitigate. Code is translated again at each new
        // address, so with random addresses a small program takes three times as long to start.
        arguments += &format!(" mitigations=off norandmaps{}", (board.emulated_clock)());
    }
    let (kernel, initramfs) = (spec.kernel.clone().into(), spec.initramfs.clone().into());
    vec![
        "-kernel".into(),
        kernel,
        "-initrd".into(),
        initramfs,
        "-append".into(),
        arguments.into(),
    ]
}

/// The id is the one that RAM has by default, so that a full migration loads either way.
pub fn mapped_ram(spec: &MachineSpec, read_only: bool) -> [String; 4] {
    let access = if read_only {
        ",readonly=on,rom=off"
    } else {
        ""
    };
    let id = Board::of_guest().ram_id;
    let file = format!(
        "memory-backend-file,id={id},size={}M,mem-path={BASE},share=off{access}",
        spec.ram_mib
    );
    [
        "-object".into(),
        file,
        "-machine".into(),
        format!("memory-backend={id}"),
    ]
}

pub fn devices(spec: &MachineSpec) -> Vec<String> {
    let socket = |id: &str, (_, fd): (&str, i32)| {
        (
            "-chardev",
            format!("socket,id={id},fd={fd},server=on,wait=off"),
        )
    };
    let mut options = vec![
        ("-global", "virtio-mmio.force-legacy=false".into()),
        socket("console", CONSOLE),
        ("-serial", "chardev:console".into()),
        socket("monitor", MONITOR),
        ("-qmp", "chardev:monitor".into()),
        socket("link", LINK),
        (
            "-device",
            format!(
                "virtio-serial-device,max_ports={}",
                2 + u8::from(spec.spare_port)
            ),
        ),
        (
            "-device",
            format!(
                "virtserialport,chardev=link,name={}",
                dormouse_link::PORT_NAME
            ),
        ),
    ];
    if spec.spare_port {
        options.extend([
            socket("spare", SPARE),
            ("-device", "virtserialport,chardev=spare".into()),
        ]);
    }
    for (index, drive) in spec.drives.iter().enumerate() {
        let access = if drive.writable {
            "cache=writeback,discard=unmap,werror=enospc"
        } else {
            "readonly=on"
        };
        let file = drive.file.replace(',', ",,");
        options.push((
            "-drive",
            format!("id=drive{index},if=none,format=raw,file=./{file},{access}"),
        ));
        options.push((
            "-device",
            format!(
                "virtio-blk-device,drive=drive{index}{}",
                (Board::of_guest().drive_place)(index)
            ),
        ));
    }
    options
        .into_iter()
        .flat_map(|(name, value)| [name.into(), value])
        .collect()
}
