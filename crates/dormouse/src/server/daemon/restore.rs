//! `restore`: fills a home from a backup, with no server running.

use std::io;
use std::os::unix::fs::{MetadataExt, chown};
use std::path::PathBuf;

use clap::Args;
use dormouse_api::home::Home;

use crate::input;
use crate::output::{note, notice};

#[derive(Args)]
pub struct RestoreArgs {
    /// The backup to read, or `-` for stdin.
    file: PathBuf,
    /// Only check that the backup is whole.
    #[arg(long)]
    check: bool,
}

pub async fn run(args: RestoreArgs) -> anyhow::Result<()> {
    let backup = input::open(&args.file)?;
    if args.check {
        dormouse_backup::check(backup)?;
        note("the backup is whole");
        return Ok(());
    }

    let home = Home::from_env()?;
    let _lock = dormouse_server::lock(&home).await?;
    // Root may just have made the lock file in the home of the service's user. Nobody else can
    // give the file away, or needs to.
    let _ = give_lock_file_to_owner(&home);
    dormouse_backup::restore(backup, &home.root)?;

    if home.config_file().with_added_extension("restored").exists() {
        notice(
            "this home's config.toml is kept, and the backup's is beside it as \
             config.toml.restored",
        );
    }
    notice(
        "keys, devices and links are back as they were at the backup; once it is up, review them \
         with `dormouse user ls`, `device ls`, `webhook ls` and `preview SANDBOX --list`",
    );
    note(format_args!(
        "restored into {}; next: dormouse up",
        home.root.display()
    ));
    Ok(())
}

fn give_lock_file_to_owner(home: &Home) -> io::Result<()> {
    let folder = fs_err::metadata(&home.root)?;
    chown(home.lock_file(), Some(folder.uid()), Some(folder.gid()))
}
