//! The two halves of the Firecracker driver, each as far as a host without working KVM can take it: our calls against
//! the real program, and the guest's end of vsock under QEMU. `DORMOUSE_TEST_DRIVER` runs every other test on it.

use std::fs;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use dormouse_link::message::{self, Reply, Request};
use dormouse_link::{Link, VSOCK_ARGUMENT, VSOCK_PORT};
use dormouse_vmm::{Drive, Driver, Firecracker, Image, Machine, MachineSpec, Qemu, SaveRam, connect_vsock};

use crate::machines::{echo, open};
use crate::support::host::driver;
use crate::support::{Host, PATIENCE, RUNTIME, assert_has, eventually, skip};

/// The whole lines that the counting kernel has printed, once there are some.
fn counted(folder: &Path) -> Vec<u32> {
    eventually("the guest to count", || {
        let console = fs::read_to_string(folder.join("console.log")).unwrap_or_default();
        let numbers: Vec<_> = console.lines().filter(|line| line.len() == 6).flat_map(str::parse).collect();
        (numbers.len() > 10).then_some(numbers)
    })
}

#[test]
#[ignore = "it needs Firecracker"]
fn firecracker_takes_our_calls_to_boot_save_restore_and_fork() {
    let found = match Firecracker::find(Path::new(Firecracker::PROGRAM)) {
        Ok(found) if dormouse_vmm::open_kvm().is_ok() => found,
        other if driver() == "firecracker" => panic!("{:?}", other.err()),
        other => return skip(&format!("this needs Firecracker and /dev/kvm: {:?}", other.err())),
    };
    let (host, _runtime) = (Host::stopped(""), RUNTIME.enter());
    let (source, kernel) =
        (host.write("kernel.c", include_str!("fixtures/counting_kernel.c")), host.folder.join("kernel"));
    let flags = "-O1 -static -nostdlib -no-pie -fno-stack-protector -mgeneral-regs-only -Wl,-Ttext-segment=0x1000000";
    assert!(Command::new("cc").args(flags.split(' ')).arg(source).arg("-o").arg(&kernel).status().unwrap().success());

    for (save, confined) in [(SaveRam::Changed, true), (SaveRam::Full, false)] {
        let driver = found.saving(save);
        let spec = |name: &str| {
            let folder = host.make_folder(format!("home/{name}-{save:?}"));
            let drives = [("disk", true), ("template", false)].map(|(file, writable)| {
                fs::write(folder.join(file), [0; 4096]).unwrap();
                Drive { file: file.into(), writable }
            });
            let (kernel, initramfs) = (kernel.clone(), host.write("initramfs", "unused"));
            MachineSpec {
                folder,
                kernel,
                initramfs,
                cpus: 2,
                ram_mib: 256,
                drives: drives.into(),
                confined,
                ..MachineSpec::default()
            }
        };
        // Returns the image, and the count that it holds.
        let save = |machine: &Machine, spec: &MachineSpec, name: &str| {
            counted(&spec.folder);
            let image = RUNTIME.block_on(machine.save(&spec.folder.join(name))).unwrap().seal().unwrap();
            std::thread::sleep(Duration::from_millis(200));
            (image, *counted(&spec.folder).last().unwrap())
        };
        let restore = |name: &str, (image, count): &(Image, u32)| {
            let spec = spec(name);
            let machine = RUNTIME.block_on(driver.restore(&spec, image)).unwrap();
            RUNTIME.block_on(machine.resume()).unwrap();
            assert!((count + 1..=count + 2).contains(&counted(&spec.folder)[0]), "{name} goes on from {count}");
            (machine, spec)
        };

        let first = spec("first");
        let booted = RUNTIME.block_on(driver.start(&first)).unwrap();
        if rustix::process::geteuid().is_root() {
            let status = fs::read_to_string(format!("/proc/{}/status", booted.pid())).unwrap();
            assert!(!status.contains("Uid:\t0\t") && !Path::new(&format!("/proc/{}/root/etc", booted.pid())).exists());
        }
        let image = save(&booted, &first, "image");
        RUNTIME.block_on(booted.kill());
        let (woken, second) = restore("second", &image);
        drop(woken);
        let parent = RUNTIME.block_on(dormouse_vmm::adopt(&second.folder)).unwrap().unwrap();
        for name in ["child", "sibling"] {
            let image = save(&parent, &second, name);
            RUNTIME.block_on(parent.resume()).unwrap();
            RUNTIME.block_on(parent.resume()).unwrap();
            RUNTIME.block_on(restore(name, &image).0.kill());
        }
        RUNTIME.block_on(parent.kill());

        fs::write(first.folder.join("image/state"), "not a snapshot").unwrap();
        let refused = RUNTIME.block_on(driver.restore(&spec("refused"), &image.0)).err().unwrap();
        assert_has(&refused.to_string(), "the saved RAM did not load");
    }
}

#[test]
fn a_firecracker_that_loses_vsock_is_refused() {
    let host = Host::stopped("[vmm]\ndriver = 'firecracker'\nfirecracker = '../firecracker'");
    host.run(&["up"]).fails("Firecracker is not installed");
    host.write_program("firecracker", "#!/bin/sh\necho Firecracker v1.16.1\n");
    host.run(&["up"]).fails("it is Firecracker v1.16.1");
    let doctor = host.run(&["doctor"]);
    assert_eq!(doctor.code, 1);
    assert_has(&doctor.stdout, "avoid 1.16.0 and 1.16.1");
}

#[test]
#[ignore = "it needs vhost-device-vsock"]
fn the_link_runs_and_resumes_on_firecrackers_kind_of_vsock() {
    let host = Host::with_sandbox(&[]);
    let folder = host.folder_of("box");
    host.run(&["sleep", "--cold", "box"]).ok();
    let sockets = tempfile::tempdir().unwrap();
    let (vhost, vsock) = (sockets.path().join("vhost"), sockets.path().join("vsock"));
    let mut device = Command::new("vhost-device-vsock");
    let device = device.args(["--guest-cid", "3", "--socket"]).arg(&vhost).arg("--uds-path").arg(&vsock).spawn();
    let mut device = device.expect("`make test-full` installs vhost-device-vsock");
    eventually("its socket", || vhost.exists().then_some(()));

    let (kernel, initramfs) = (host.home.join("boot/kernel/vmlinux"), host.home.join("boot/initramfs"));
    let spec = MachineSpec { kernel, initramfs, cpus: 1, ram_mib: 512, ..MachineSpec::default() };
    let mut arguments = Qemu::find(Path::new(Qemu::program())).unwrap().machine_arguments(&spec);
    arguments.last_mut().unwrap().push(format!(" {VSOCK_ARGUMENT}"));
    let devices = format!(
        "-object memory-backend-memfd,id=ram,size=512M,share=on -machine memory-backend=ram \
         -global virtio-mmio.force-legacy=false -serial null \
         -chardev socket,id=vsock,path={} -device vhost-user-vsock-device,chardev=vsock \
         -drive id=a,if=none,format=raw,file=disk.ext4 -device virtio-blk-device,drive=a \
         -drive id=b,if=none,format=raw,file=template.sqfs,readonly=on -device virtio-blk-device,drive=b",
        vhost.display()
    );
    let mut qemu =
        Command::new(Qemu::program()).args(arguments).args(devices.split(' ')).current_dir(folder).spawn().unwrap();

    let mut data = vec![0; 4 << 20];
    blake3::Hasher::new().finalize_xof().fill(&mut data);
    let (link, mut cuts) = (Link::host(1), 0);
    let outcome = RUNTIME.block_on(async {
        let cutting = async {
            for millis in [300, 41, 7, 90, 150].into_iter().cycle() {
                let connected = tokio::time::timeout(Duration::from_secs(1), connect_vsock(&vsock, VSOCK_PORT)).await;
                let Ok(Ok(pipe)) = connected else {
                    tokio::time::sleep(Duration::from_millis(500)).await;
                    continue;
                };
                let _ = tokio::time::timeout(Duration::from_millis(millis), link.run(pipe)).await;
                cuts += 1;
            }
        };
        let work = async {
            let mut mount = open(&link, Request::Mount { extra: Vec::new(), for_layer: false }).await;
            message::receive::<Reply<()>>(&mut mount).await.unwrap().unwrap();
            echo(&link, &data).await
        };
        tokio::select! {
            () = cutting => unreachable!(),
            back = tokio::time::timeout(PATIENCE, work) => back,
        }
    });
    for child in [&mut qemu, &mut device] {
        child.kill().unwrap();
        child.wait().unwrap();
    }
    assert!(outcome.unwrap() == data && cuts > 1);
}
