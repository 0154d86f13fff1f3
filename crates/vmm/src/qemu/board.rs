//! What differs between QEMU's machines: `microvm` for x86-64, and `virt` for arm64.

use std::sync::OnceLock;
use std::time::{Duration, Instant};

use dormouse_arch::Arch;

pub struct Board {
    pub program: &'static str,
    /// Debian's.
    pub package: &'static str,
    pub machine: &'static str,
    pub emulated_cpu: &'static str,
    pub kernel_arguments: &'static str,
    pub emulated_clock: fn() -> String,
    /// What makes the guest find its drives in their order.
    pub drive_place: fn(usize) -> String,
    /// What the machine calls its RAM.
    pub ram_id: &'static str,
    /// A guest's address that nothing is laid over, and how far into RAM that is.
    pub landmark: (usize, usize),
}

const MICROVM: Board = Board {
    program: "qemu-system-x86_64",
    package: "qemu-system-x86",
    machine: "microvm,acpi=on,rtc=on,pcie=off,usb=off",
    // Five-level paging and byte-wise string copies are features that only cost time when emulated. The kernel takes
    // `fsrm` to imply `erms`, so the two go together.
    emulated_cpu: "max,la57=off,erms=off,fsrm=off",
    // A panic resets the machine, which ends QEMU.
    kernel_arguments: "console=ttyS0 reboot=t",
    // Left to calibrate its clock against an emulated timer, the kernel hangs on half of all boots.
    emulated_clock: || format!(" tsc_early_khz={} tsc=reliable", tsc_khz()),
    drive_place: |_| String::new(),
    ram_id: "microvm.ram",
    // The first megabyte has ROMs laid over it.
    landmark: (1 << 20, 1 << 20),
};

const VIRT: Board = Board {
    program: "qemu-system-aarch64",
    package: "qemu-system-arm",
    // KVM has only the host's own version of the interrupt controller, and the ITS is for PCI.
    machine: "virt,gic-version=max,its=off",
    // `max` has pointer authentication and wide vectors, which are slow to emulate.
    emulated_cpu: "neoverse-n1",
    kernel_arguments: "console=ttyAMA0",
    emulated_clock: String::new,
    // It would fill its buses from the last, and the kernel looks from the first.
    drive_place: |index| format!(",bus=virtio-mmio-bus.{index}"),
    ram_id: "mach-virt.ram",
    landmark: (1 << 30, 0),
};

impl Board {
    pub fn of_guest() -> &'static Self {
        match Arch::guest() {
            Arch::X86_64 => &MICROVM,
            Arch::Arm64 => &VIRT,
        }
    }
}

/// The rate of the host's time-stamp counter, which an emulated guest reads directly.
fn tsc_khz() -> u128 {
    /// The counter and the clock at one moment: the closest pair of several, in case we are preempted between them.
    fn sample() -> (u64, Instant) {
        let pairs = (0..16).map(|_| (counter(), Instant::now(), counter()));
        let (before, time, _) = pairs
            .min_by_key(|&(before, _, after)| after.wrapping_sub(before))
            .expect("there are 16");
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

#[cfg(target_arch = "x86_64")]
#[expect(unsafe_code)]
fn counter() -> u64 {
    // SAFETY: every x86-64 CPU has this instruction, and it touches no memory.
    unsafe { std::arch::x86_64::_rdtsc() }
}

/// On other hosts QEMU counts nanoseconds.
#[cfg(not(target_arch = "x86_64"))]
fn counter() -> u64 {
    static START: OnceLock<Instant> = OnceLock::new();
    START
        .get_or_init(Instant::now)
        .elapsed()
        .as_nanos()
        .try_into()
        .unwrap_or(u64::MAX)
}
