//! A machine without a VMM, from which a driver outside this crate can be made, as in tests.

use std::io;
use std::path::Path;
use std::sync::Arc;

use async_trait::async_trait;
use tokio::sync::watch;

use crate::Pipe;
use crate::folder::Folder;
use crate::launch::LaunchedProcess;
use crate::machine::{AfterSave, Control, Machine};
use crate::process::{Process, Usage};
use crate::record::Record;
use crate::spec::Port;

/// Makes a machine in `folder` whose guest is whatever answers on the pipes that `connect` opens.
///
/// The child process `pid` stands in for the VMM: the machine ends when that process does, and
/// killing the machine kills and reaps it. The machine cannot be paused, saved or adopted.
pub fn stand_in_machine(
    folder: &Path,
    pid: u32,
    connect: impl Fn(Port) -> Box<dyn Pipe> + Send + Sync + 'static,
) -> io::Result<Machine> {
    let vmm = LaunchedProcess {
        process: Arc::new(Process::open(pid)?),
        folder: Arc::new(Folder::open(folder)?),
        record: Record::default(),
    };
    let control = StandIn {
        connect: Box::new(connect),
    };
    let (_, never_stalled) = watch::channel(false);
    Ok(Machine::new(
        vmm,
        Box::new(control),
        Vec::new(),
        never_stalled,
    ))
}

struct StandIn {
    connect: Box<dyn Fn(Port) -> Box<dyn Pipe> + Send + Sync>,
}

#[async_trait]
impl Control for StandIn {
    async fn connect(&self, _vmm: &LaunchedProcess, port: Port) -> io::Result<Box<dyn Pipe>> {
        Ok((self.connect)(port))
    }

    async fn pause(&self) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }

    async fn resume(&self) -> io::Result<()> {
        Ok(())
    }

    async fn save(
        &self,
        _vmm: &LaunchedProcess,
        _into: &Path,
        _afterwards: AfterSave,
    ) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }

    /// The process does none of the guest's work, so its usage does not count.
    fn usage(&self, _process: Usage) -> Usage {
        Usage::default()
    }
}
