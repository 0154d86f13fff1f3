//! What differs between QEMU's machines: `microvm` for x86-64, and `virt` for arm64.

use std::sync::OnceLock;
use std::time::{Duration, Instant};

use dormouse_arch::Arch;

pub struct Board {
    pub program: &'static str,
    /// The Debian package that has the program.
    pub package: &'static str,
    pub machine: &'static str,
    pub emulated_cpu: &'static str,
    pub kernel_arguments: &'static str,
    /// The kernel's arguments about its clock under emulation, each with a space in front.
    pub emulated_clock: fn() -> String,
    /// The option of a drive's device, given its index, that makes the guest find its drives in
    /// their order.
    pub drive_bus: fn(usize) -> String,
    /// What the machine calls its RAM.
    pub ram_id: &'static str,
    /// A guest's physical address that is RAM with nothing laid over it. QEMU is asked where it has
    /// mapped that.
    pub probe_address: usize,
    /// How far into RAM `probe_address` is.
    pub probe_offset: usize,
}

const MICROVM: Board = Board {
    program: "qemu-system-x86_64",
    package: "qemu-system-x86",
    machine: "microvm,acpi=on,rtc=on,pcie=off,usb=off",
    // Five-level paging and byte-wise string copies are features that only cost time when emulated.
    // The kernel takes `fsrm` to imply `erms`, so the two go together.
    emulated_cpu: "max,la57=off,erms=off,fsrm=off",
    // A panic resets the machine, which ends QEMU.
    kernel_arguments: "console=ttyS0 reboot=t",
    // Left to calibrate its clock against an emulated timer, the kernel hangs on half of all boots.
    emulated_clock: || format!(" tsc_early_khz={} tsc=reliable", tsc_khz()),
    drive_bus: |_| String::new(),
    ram_id: "microvm.ram",
    // The first megabyte has ROMs laid over it.
    probe_address: 1 << 20,
    probe_offset: 1 << 20,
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
    // QEMU would fill its buses from the last, and the kernel looks from the first.
    drive_bus: |index| format!(",bus=virtio-mmio-bus.{index}"),
    ram_id: "mach-virt.ram",
    probe_address: 1 << 30,
    probe_offset: 0,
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
    static KHZ: OnceLock<u128> = OnceLock::new();
    *KHZ.get_or_init(|| {
        let first = Sample::best();
        std::thread::sleep(Duration::from_millis(20));
        let last = Sample::best();
        let ticks = u128::from(last.ticks.wrapping_sub(first.ticks));
        ticks * 1_000_000 / (last.time - first.time).as_nanos()
    })
}

/// The counter and the clock at about the same moment.
struct Sample {
    ticks: u64,
    time: Instant,
    /// How many ticks it took to read the clock.
    uncertainty: u64,
}

impl Sample {
    fn take() -> Self {
        let ticks = counter();
        let time = Instant::now();
        let uncertainty = counter().wrapping_sub(ticks);
        Self {
            ticks,
            time,
            uncertainty,
        }
    }

    /// The most exact of several, in case we are preempted during one.
    fn best() -> Self {
        let samples = (0..16).map(|_| Self::take());
        let best = samples.min_by_key(|sample| sample.uncertainty);
        best.expect("there are 16")
    }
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
    let elapsed = START.get_or_init(Instant::now).elapsed();
    u64::try_from(elapsed.as_nanos()).unwrap_or(u64::MAX)
}
