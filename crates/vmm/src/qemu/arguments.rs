//! QEMU's command line, and the guest kernel's.

use std::ffi::OsString;
use std::sync::OnceLock;
use std::time::{Duration, Instant};

use super::{Acceleration, CONSOLE, LINK, MONITOR, PID_FILE};
use crate::MachineSpec;

const KERNEL: &[&str] = &[
    "console=ttyS0 quiet",
    // A panic resets the machine, which ends QEMU.
    "panic=-1 reboot=t",
    // Root in the workload can then neither read nor change the kernel's memory, and so not init's.
    "lockdown=confidentiality lsm=lockdown,landlock,yama",
    // Work at boot that a microVM has no use for.
    "cryptomgr.notests audit=0 i8042.noaux i8042.nokbd no_timer_check noreplace-smp",
];

pub fn machine(spec: &MachineSpec, acceleration: Acceleration) -> Vec<OsString> {
    let mut kernel = KERNEL.join(" ");
    let (accel, cpu) = match acceleration {
        Acceleration::Kvm => ("kvm", "host"),
        Acceleration::Emulation => {
            // Left to calibrate its clock against an emulated timer, the kernel hangs on half of all boots. An emulated
            // CPU does not speculate, so there is nothing to mitigate.
            kernel += &format!(" tsc_early_khz={} tsc=reliable mitigations=off", tsc_khz());
            // Five-level paging and byte-wise string copies are features that only cost time when emulated. The kernel
            // takes `fsrm` to imply `erms`, so the two go together.
            ("tcg", "max,la57=off,erms=off,fsrm=off")
        }
    };
    let options: [(&str, OsString); 10] = [
        ("-machine", "microvm,acpi=on,rtc=on,pcie=off,usb=off".into()),
        ("-accel", accel.into()),
        ("-cpu", cpu.into()),
        ("-smp", spec.cpus.to_string().into()),
        ("-m", spec.ram_mib.to_string().into()),
        ("-kernel", spec.kernel.clone().into()),
        ("-initrd", spec.initramfs.clone().into()),
        ("-append", kernel.into()),
        ("-display", "none".into()),
        ("-sandbox", "on,obsolete=deny,elevateprivileges=deny,spawn=deny,resourcecontrol=deny".into()),
    ];
    let flags = ["-nodefaults", "-no-user-config", "-no-reboot"].map(OsString::from);
    options.into_iter().flat_map(|(name, value)| [name.into(), value]).chain(flags).collect()
}

pub fn devices(spec: &MachineSpec) -> Vec<String> {
    let socket = |id: &str, (_, fd): (&str, i32)| ("-chardev", format!("socket,id={id},fd={fd},server=on,wait=off"));
    let mut options = vec![
        ("-pidfile", PID_FILE.into()),
        ("-global", "virtio-mmio.force-legacy=false".into()),
        socket("console", CONSOLE),
        ("-serial", "chardev:console".into()),
        socket("monitor", MONITOR),
        ("-mon", "chardev=monitor,mode=control".into()),
        socket("link", LINK),
        ("-device", "virtio-serial-device,max_ports=2".into()),
        ("-device", format!("virtserialport,chardev=link,name={}", spec.link_name)),
    ];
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
