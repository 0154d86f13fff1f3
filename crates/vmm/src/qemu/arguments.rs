//! QEMU's command line, and the guest kernel's.

use std::ffi::OsString;
use std::sync::OnceLock;
use std::time::{Duration, Instant};

use super::{Acceleration, CONSOLE, LINK, MONITOR, SPARE};
use crate::image::BASE;
use crate::{KERNEL_ARGUMENTS, MachineSpec};

/// Changes with the machine and its devices, which a snapshot must find as it left them.
pub const LAYOUT: u32 = 1;

pub fn machine(spec: &MachineSpec, acceleration: Acceleration) -> Vec<OsString> {
    let (accel, cpu) = match acceleration {
        Acceleration::Kvm => ("kvm", "host"),
        // Five-level paging and byte-wise string copies are features that only cost time when emulated. The kernel
        // takes `fsrm` to imply `erms`, so the two go together.
        Acceleration::Emulation => ("tcg,tb-size=256", "max,la57=off,erms=off,fsrm=off"),
    };
    let options = [
        // A device state that is saved without RAM has neither a description nor a configuration.
        ("-machine", "microvm,acpi=on,rtc=on,pcie=off,usb=off,suppress-vmdesc=on"),
        ("-global", "migration.send-configuration=off"),
        ("-accel", accel),
        ("-cpu", cpu),
        ("-smp", &spec.cpus.to_string()),
        ("-m", &spec.ram_mib.to_string()),
        ("-display", "none"),
        ("-sandbox", "on,obsolete=deny,elevateprivileges=deny,spawn=deny,resourcecontrol=deny"),
    ];
    let flags = ["-nodefaults", "-no-user-config", "-no-reboot"];
    options.into_iter().flat_map(<[_; 2]>::from).chain(flags).map(OsString::from).collect()
}

pub fn kernel(spec: &MachineSpec, acceleration: Acceleration) -> Vec<OsString> {
    // A panic resets the machine, which ends QEMU.
    let mut arguments = KERNEL_ARGUMENTS.join(" ") + " reboot=t";
    if acceleration == Acceleration::Emulation {
        // Left to calibrate its clock against an emulated timer, the kernel hangs on half of all boots. An emulated
        // CPU does not speculate, so there is nothing to mitigate. Code is translated again at each new address, so
        // with random addresses a small program takes three times as long to start.
        arguments += &format!(" tsc_early_khz={} tsc=reliable mitigations=off norandmaps", tsc_khz());
    }
    let (kernel, initramfs) = (spec.kernel.clone().into(), spec.initramfs.clone().into());
    vec!["-kernel".into(), kernel, "-initrd".into(), initramfs, "-append".into(), arguments.into()]
}

/// The id is the one that RAM has by default, so that a full migration loads either way.
pub fn mapped_ram(spec: &MachineSpec, read_only: bool) -> [String; 4] {
    let access = if read_only { ",readonly=on,rom=off" } else { "" };
    let file = format!("memory-backend-file,id=microvm.ram,size={}M,mem-path={BASE},share=off{access}", spec.ram_mib);
    ["-object".into(), file, "-machine".into(), "memory-backend=microvm.ram".into()]
}

pub fn devices(spec: &MachineSpec) -> Vec<String> {
    let socket = |id: &str, (_, fd): (&str, i32)| ("-chardev", format!("socket,id={id},fd={fd},server=on,wait=off"));
    let mut options = vec![
        ("-global", "virtio-mmio.force-legacy=false".into()),
        socket("console", CONSOLE),
        ("-serial", "chardev:console".into()),
        socket("monitor", MONITOR),
        ("-mon", "chardev=monitor,mode=control".into()),
        socket("link", LINK),
        ("-device", format!("virtio-serial-device,max_ports={}", 2 + u8::from(spec.spare_port))),
        ("-device", format!("virtserialport,chardev=link,name={}", dormouse_link::PORT_NAME)),
    ];
    if spec.spare_port {
        options.extend([socket("spare", SPARE), ("-device", "virtserialport,chardev=spare".into())]);
    }
    for (index, drive) in spec.drives.iter().enumerate() {
        let access = if drive.writable { "cache=writeback,discard=unmap,werror=enospc" } else { "readonly=on" };
        let file = drive.file.replace(',', ",,");
        options.push(("-drive", format!("id=drive{index},if=none,format=raw,file=./{file},{access}")));
        options.push(("-device", format!("virtio-blk-device,drive=drive{index}")));
    }
    options.into_iter().flat_map(|(name, value)| [name.into(), value]).collect()
}

/// The rate of the host's time-stamp counter, which an emulated guest reads directly.
fn tsc_khz() -> u128 {
    /// The counter and the clock at one moment: the closest pair of several, in case we are preempted between them.
    fn sample() -> (u64, Instant) {
        let pairs = (0..16).map(|_| (counter(), Instant::now(), counter()));
        let (before, time, _) =
            pairs.min_by_key(|&(before, _, after)| after.wrapping_sub(before)).expect("there are 16");
        (before, time)
    }
    static KHZ: OnceLock<u128> = OnceLock::new();
    *KHZ.get_or_init(|| {
        let (first, start) = sample();
        std::thread::sleep(Duration::from_millis(20));
        let (last, end) = sample();
        u128::from(last.wrapping_sub(first)) * 1_000_000 / (end - start).as_nanos()
    })
}

#[expect(unsafe_code)]
fn counter() -> u64 {
    // SAFETY: every x86-64 CPU has this instruction, and it touches no memory.
    unsafe { std::arch::x86_64::_rdtsc() }
}
