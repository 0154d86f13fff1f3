//! The layers beneath the server, with real VMs: the link through cuts, and the choice of driver.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use dormouse_image::Cache;
use dormouse_link::message::{self, ByteBuf, Output, Process, Reply, Request, Selector, Spawn};
use dormouse_link::{Link, Stream};
use dormouse_sandbox::{Candidate, Platform};
use dormouse_vmm::{Acceleration, MachineSpec, Port, Qemu};
use tokio::io::AsyncWriteExt;
use tokio::time::timeout;

use crate::support::host::is_slow;
use crate::support::{Host, RUNTIME, WAIT_TIMEOUT, assert_has, noise, runs_in_vms, scenario, skip};

async fn open(link: &Link, request: Request) -> Stream {
    let mut stream = link.open();
    message::send(&mut stream, &request).await.unwrap();
    stream
}

/// Reads the reply with which the guest confirms a request about a process.
async fn expect_process(stream: &mut Stream) {
    let reply = message::receive::<Reply<Process>>(stream).await.unwrap();
    reply.unwrap();
}

/// Sends `data` through `cat` in the guest.
async fn echo(link: &Link, data: &[u8]) -> Vec<u8> {
    let spawn = Spawn {
        id: "cat".into(),
        argv: vec![ByteBuf::from("cat")],
        user: "user".into(),
        stdin: true,
        ..Spawn::default()
    };
    expect_process(&mut open(link, Request::Spawn(spawn)).await).await;

    let write = Request::Input {
        process: Selector::Id("cat".into()),
        offset: None,
        close: true,
    };
    let mut input = open(link, write).await;
    let attach = Request::Attach {
        process: Selector::Id("cat".into()),
        offset: Some(0),
    };
    let mut output = open(link, attach).await;

    let feed = async {
        input.write_all(data).await.unwrap();
        input.shutdown().await.unwrap();
    };
    let gather = async {
        expect_process(&mut output).await;
        let mut echoed = Vec::new();
        while let Output::Data { bytes, .. } = message::receive(&mut output).await.unwrap() {
            echoed.extend_from_slice(&bytes);
            let acknowledged = echoed.len() as u64;
            message::send(&mut output, &acknowledged).await.unwrap();
        }
        echoed
    };
    let ((), echoed) = tokio::join!(feed, gather);
    echoed
}

#[test]
fn streams_survive_the_link_being_cut_repeatedly() {
    let host = Host::with_sandbox(&[]);
    let folder = host.folder_of("box");
    host.crash_server();
    let data = noise(12 << 20);

    let mut cuts = 0;
    let echoed = RUNTIME.block_on(async {
        let machine = dormouse_vmm::adopt(&folder).await.unwrap().unwrap();
        let link = Link::host(1);
        let keep_cutting = async {
            for millis in [3, 41, 7, 90, 17, 150].into_iter().cycle() {
                let pipe = machine.connect(Port::Link).await.unwrap();
                let outcome = timeout(Duration::from_millis(millis), link.run(pipe)).await;
                assert!(outcome.is_err(), "{outcome:?}");
                cuts += 1;
            }
        };
        tokio::select! {
            () = keep_cutting => unreachable!(),
            echoed = timeout(WAIT_TIMEOUT, echo(&link, &data)) => echoed.unwrap(),
        }
    });
    assert!(echoed == data);
    assert!(cuts > 0);

    host.up();
    assert_eq!(host.sh("echo fine"), "fine");
}

fn qemu() -> Qemu {
    Qemu::find(Path::new(Qemu::program())).unwrap()
}

/// Returns a script that runs QEMU with the arguments for emulation in the place of those for KVM,
/// so it works on any machine.
fn emulating_script() -> String {
    let arguments = qemu().machine_arguments(&MachineSpec::default());
    let value_of = |option: &str| {
        let mut from_option = arguments.iter().skip_while(|word| *word != option);
        from_option.nth(1).unwrap().display().to_string()
    };
    let accelerator = value_of("-accel");
    let cpu = value_of("-cpu");
    let kernel_options = value_of("-append");
    format!(
        r#"[[ "$*" = *-kernel* ]] && set -- "$@" -append '{kernel_options}'
exec qemu-system-x86_64 "${{@/#kvm/{accelerator}}}" -cpu '{cpu}'"#
    )
}

/// What a platform made of its one candidate.
struct Choice {
    is_accepted: bool,
    /// The reasons that it gave for any failed trial.
    complaints: String,
}

/// Tries stand-ins for a QEMU with KVM, all of which claim one version.
struct Trials {
    host: Host,
    boot_folder: PathBuf,
    broken: Arc<Qemu>,
}

impl Trials {
    fn prepare() -> Self {
        let host = Host::start("");
        host.cli("template build base").ok();
        let boot_folder = host.make_folder("boot");
        symlink(host.home.join("boot/kernel"), boot_folder.join("kernel")).unwrap();
        let broken = stand_in(&host, "broken", "echo 'KVM internal error' >&2; exit 1");
        Self {
            host,
            boot_folder,
            broken,
        }
    }

    fn cache_folder(&self) -> PathBuf {
        self.host.folder.join("trials")
    }

    fn choose(&self, driver: Arc<Qemu>) -> Choice {
        let candidate = Candidate {
            driver,
            version: "1".into(),
            // A guest that wakes without its changed pages may hang, and the trial then waits all
            // of this.
            timeout: Duration::from_secs(60),
        };
        let platform = Platform::new(
            self.boot_folder.clone(),
            Cache::new(&self.cache_folder()),
            vec![candidate],
            Arc::new(qemu()),
            dormouse_init::GUEST_INIT,
        );
        RUNTIME.block_on(platform.prepare()).unwrap();
        let is_accepted = platform.driver().accelerated();
        let complaints = platform.rejected().concat();
        Choice {
            is_accepted,
            complaints,
        }
    }
}

/// Returns a driver that asks for KVM, and whose VMM is a script.
fn stand_in(host: &Host, name: &str, script: &str) -> Arc<Qemu> {
    let script = format!("#!/bin/bash\n[ \"$1\" = --version ] && exit\n{script}\n");
    let program = host.write_program(name, &script);
    Arc::new(Qemu::find(&program).unwrap().with(Acceleration::Kvm))
}

fn can_emulate_guests() -> bool {
    if !runs_in_vms() {
        return false;
    }
    if is_slow() {
        skip("this test's own guests are emulated, which is too slow in an emulated machine");
    }
    !is_slow()
}

scenario!(the_trial_of_a_driver if can_emulate_guests: Trials::prepare =>
    fails_if_no_guest_boots,
    is_repeated_after_a_failure,
    is_remembered_after_a_pass,
    falls_back_to_saving_all_ram_if_changes_are_lost,
);

fn fails_if_no_guest_boots(trials: &Trials) {
    let choice = trials.choose(trials.broken.clone());
    assert!(!choice.is_accepted);
    assert_has(&choice.complaints, "KVM internal error");
}

fn is_repeated_after_a_failure(trials: &Trials) {
    let choice = trials.choose(stand_in(&trials.host, "working", &emulating_script()));
    assert_eq!(choice.complaints, "");
    assert!(choice.is_accepted);
}

fn is_remembered_after_a_pass(trials: &Trials) {
    let choice = trials.choose(trials.broken.clone());
    assert_eq!(choice.complaints, "");
    assert!(choice.is_accepted);
}

fn falls_back_to_saving_all_ram_if_changes_are_lost(trials: &Trials) {
    // The guests get a shared mapping, so the pages that they change go unseen.
    let share_ram = r#"set -- "${@/share=off*/share=on}"; exec "#;
    let script = emulating_script().replace("exec ", share_ram);
    fs::remove_dir_all(trials.cache_folder()).unwrap();

    let choice = trials.choose(stand_in(&trials.host, "forgetful", &script));
    assert!(choice.is_accepted);
    assert_has(
        &choice.complaints,
        "failed its trial of saving only changed RAM",
    );
}
