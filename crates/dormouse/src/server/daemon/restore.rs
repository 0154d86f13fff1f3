//! `restore`, which needs no server.

use std::io::Read;
use std::os::unix::fs::{MetadataExt, chown};
use std::path::Path;

use dormouse_api::home::Home;
use fs_err as fs;

use crate::output::note;

pub async fn restore(file: &Path, only_check: bool) -> anyhow::Result<()> {
    let input: Box<dyn Read> = if file == "-" {
        Box::new(std::io::stdin())
    } else {
        Box::new(fs::File::open(file)?)
    };
    if only_check {
        return dormouse_backup::check(input).map(|()| note("the backup is whole"));
    }
    let home = Home::from_env()?;
    let _alone = dormouse_server::lock(&home).await?;
    // Root may have made it in the home of the service's user. Nobody else can give it away, or needs to.
    let _ = fs::metadata(&home.root)
        .and_then(|about| chown(home.lock_file(), Some(about.uid()), Some(about.gid())));
    dormouse_backup::restore(input, &home.root)?;
    if home.config_file().with_added_extension("restored").exists() {
        note(
            "note: this home's config.toml is kept, and the backup's is beside it as config.toml.restored",
        );
    }
    note(
        "note: keys, devices and links are back as they were at the backup; once it is up, review them with \
         `dormouse user ls`, `device ls`, `webhook ls` and `preview SANDBOX --list`",
    );
    note(format_args!(
        "restored into {}; next: dormouse up",
        home.root.display()
    ));
    Ok(())
}
