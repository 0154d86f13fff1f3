//! A driver whose machines are simulated [`Guest`]s.
//!
//! Like containers they are no VMs, so they need no kernel, and go cold where a VM would sleep.

use std::process::{ChildStdin, Command, Stdio};
use std::sync::Arc;

use async_trait::async_trait;
use dormouse_vmm::{
    Driver, Error, Fingerprint, Image, Machine, MachineSpec, Pipe, Port, SaveRam, stand_in_machine,
};
use parking_lot::Mutex;

use crate::guest::{Guest, History};

const PIPE_BYTES: usize = 64 * 1024;

/// Clones share their machines and their history.
#[derive(Clone, Default)]
pub struct SimulatedDriver {
    history: Arc<Mutex<History>>,
    /// The input of each `cat` that stands in for a VMM. Such a process ends when its input is
    /// closed, so none outlives the tests.
    vmm_inputs: Arc<Mutex<Vec<ChildStdin>>>,
}

impl SimulatedDriver {
    pub fn history(&self) -> History {
        self.history.lock().clone()
    }

    /// Ends every machine without a word to the host, as when a VMM crashes.
    pub fn crash_machines(&self) {
        self.vmm_inputs.lock().clear();
    }
}

#[async_trait]
impl Driver for SimulatedDriver {
    fn name(&self) -> &'static str {
        "simulated"
    }

    fn is_vm(&self) -> bool {
        false
    }

    fn accelerated(&self) -> bool {
        false
    }

    fn uses_vsock(&self) -> bool {
        false
    }

    fn fingerprint(&self) -> Fingerprint {
        Fingerprint::default()
    }

    fn saves(&self) -> SaveRam {
        SaveRam::Full
    }

    fn saving(&self, _how: SaveRam) -> Arc<dyn Driver> {
        Arc::new(self.clone())
    }

    fn unconfined(&self) -> Option<String> {
        None
    }

    async fn start(&self, spec: &MachineSpec) -> Result<Machine, Error> {
        let mut vmm = Command::new("cat")
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .spawn()?;
        self.vmm_inputs.lock().extend(vmm.stdin.take());

        let guest = Guest::boot(self.history.clone());
        let connect = move |_port: Port| -> Box<dyn Pipe> {
            let (host_end, guest_end) = tokio::io::duplex(PIPE_BYTES);
            tokio::spawn(guest.clone().serve(guest_end));
            Box::new(host_end)
        };
        Ok(stand_in_machine(&spec.folder, vmm.id(), connect)?)
    }

    async fn restore(&self, _spec: &MachineSpec, _image: &Image) -> Result<Machine, Error> {
        Err(Error::Load("a simulated machine has no RAM".into()))
    }
}
