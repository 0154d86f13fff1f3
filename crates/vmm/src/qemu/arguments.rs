//! QEMU's command line, and the guest kernel's.

use std::ffi::OsString;

use super::Acceleration;
use super::board::Board;
use super::sockets::{CONSOLE, INCOMING_FD, LINK, MONITOR, SPARE, Socket};
use crate::ram::BASE;
use crate::spec::{Drive, KERNEL_ARGUMENTS, MachineSpec};

/// Part of the fingerprint. It changes with the machine and its devices, which a snapshot must find
/// as it left them.
pub const LAYOUT: u32 = 1;

const SANDBOX: &str = "on,obsolete=deny,elevateprivileges=deny,spawn=deny,resourcecontrol=deny";

/// How QEMU opens the file that it maps as RAM. It maps it privately either way.
#[derive(Clone, Copy)]
pub enum OpenMode {
    ReadOnly,
    ReadWrite,
}

/// A command line that is being put together.
pub struct Arguments<'a> {
    spec: &'a MachineSpec,
    acceleration: Acceleration,
    board: &'static Board,
    words: Vec<OsString>,
}

impl<'a> Arguments<'a> {
    /// The arguments that make a machine with no device.
    pub fn new(spec: &'a MachineSpec, acceleration: Acceleration) -> Self {
        let mut arguments = Self {
            spec,
            acceleration,
            board: Board::of_guest(),
            words: Vec::new(),
        };
        arguments.add_machine();
        arguments
    }

    pub fn into_words(self) -> Vec<OsString> {
        self.words
    }

    fn flag(&mut self, name: &str) {
        self.words.push(name.into());
    }

    fn option(&mut self, name: &str, value: impl Into<OsString>) {
        self.words.push(name.into());
        self.words.push(value.into());
    }

    fn add_machine(&mut self) {
        let board = self.board;
        let (accel, cpu) = match self.acceleration {
            Acceleration::Kvm => ("kvm", "host"),
            Acceleration::Emulation => ("tcg,tb-size=256", board.emulated_cpu),
        };
        // A device state that is saved without RAM has neither a description nor a configuration.
        self.option("-machine", format!("{},suppress-vmdesc=on", board.machine));
        // The host could otherwise merge equal pages of different users' guests, and their timing
        // would show it.
        self.option("-machine", "mem-merge=off");
        self.option("-global", "migration.send-configuration=off");
        self.option("-accel", accel);
        self.option("-cpu", cpu);
        self.option("-smp", self.spec.cpus.to_string());
        self.option("-m", self.spec.ram_mib.to_string());
        self.option("-display", "none");
        self.option("-sandbox", SANDBOX);
        self.flag("-nodefaults");
        self.flag("-no-user-config");
        self.flag("-no-reboot");
    }

    /// Has the machine boot its kernel.
    pub fn add_kernel(&mut self) {
        let common = KERNEL_ARGUMENTS.join(" ");
        let mut command_line = format!("{} {common}", self.board.kernel_arguments);
        if self.acceleration == Acceleration::Emulation {
            // An emulated CPU does not speculate, so there is nothing to mitigate. Code is
            // translated again at each new address, so with random addresses a small program takes
            // three times as long to start.
            command_line += " mitigations=off norandmaps";
            command_line += &(self.board.emulated_clock)();
        }
        self.option("-kernel", self.spec.kernel.clone());
        self.option("-initrd", self.spec.initramfs.clone());
        self.option("-append", command_line);
    }

    /// Has the machine wait for a saved state, and stay paused once it has loaded that.
    pub fn add_incoming(&mut self) {
        self.flag("-S");
        self.option("-incoming", format!("fd:{INCOMING_FD}"));
    }

    /// Has the machine map its base as RAM.
    pub fn add_mapped_ram(&mut self, mode: OpenMode) {
        // This is the id that RAM has by default, so that a full migration loads either way.
        let id = self.board.ram_id;
        let size = self.spec.ram_mib;
        let access = match mode {
            OpenMode::ReadOnly => ",readonly=on,rom=off",
            OpenMode::ReadWrite => "",
        };
        self.option(
            "-object",
            format!("memory-backend-file,id={id},size={size}M,mem-path={BASE},share=off{access}"),
        );
        self.option("-machine", format!("memory-backend={id}"));
    }

    /// Adds the console, the monitor, the link and the drives.
    pub fn add_devices(&mut self) {
        let spec = self.spec;
        self.option("-global", "virtio-mmio.force-legacy=false");
        self.add_socket(CONSOLE);
        self.option("-serial", "chardev:console");
        self.add_socket(MONITOR);
        self.option("-qmp", "chardev:monitor");

        let ports = if spec.spare_port { 3 } else { 2 };
        let link_name = dormouse_link::PORT_NAME;
        self.add_socket(LINK);
        self.option("-device", format!("virtio-serial-device,max_ports={ports}"));
        self.option(
            "-device",
            format!("virtserialport,chardev=link,name={link_name}"),
        );
        if spec.spare_port {
            self.add_socket(SPARE);
            self.option("-device", "virtserialport,chardev=spare");
        }

        for (index, drive) in spec.drives.iter().enumerate() {
            self.add_drive(index, drive);
        }
    }

    fn add_socket(&mut self, socket: Socket) {
        let Socket { id, fd, .. } = socket;
        self.option(
            "-chardev",
            format!("socket,id={id},fd={fd},server=on,wait=off"),
        );
    }

    fn add_drive(&mut self, index: usize, drive: &Drive) {
        let access = if drive.writable {
            "cache=writeback,discard=unmap,werror=enospc"
        } else {
            "readonly=on"
        };
        // A comma in a value is written twice.
        let file = drive.file.replace(',', ",,");
        let bus = (self.board.drive_bus)(index);
        self.option(
            "-drive",
            format!("id=drive{index},if=none,format=raw,file=./{file},{access}"),
        );
        self.option(
            "-device",
            format!("virtio-blk-device,drive=drive{index}{bus}"),
        );
    }
}
