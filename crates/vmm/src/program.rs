//! Finds a VMM's program, asks for its version, and works out which files it needs in order to run.

use std::io::{self, Read};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;

use fs_err as fs;

use crate::Error;
use crate::confine::{AllowedPaths, Rules, landlock_version};

/// Why a program cannot be confined to its own files.
#[derive(Debug, Clone, thiserror::Error)]
pub enum Unconfinable {
    #[error("the kernel has no Landlock")]
    NoLandlock,
    #[error("{0} is a script, which may need any file")]
    Script(PathBuf),
    #[error("{0} needs files outside the usual folders")]
    UnusualFiles(PathBuf),
    #[error("{0}")]
    Unresolvable(Arc<io::Error>),
}

/// The file that running `program` would run.
pub fn locate(program: &Path) -> Option<PathBuf> {
    let is_bare_name = program.components().count() == 1;
    // An empty search path is one empty folder, which leaves `program` as it is.
    let search_path = match std::env::var_os("PATH") {
        Some(path) if is_bare_name => path,
        _ => Default::default(),
    };
    std::env::split_paths(&search_path)
        .map(|folder| folder.join(program))
        .find(|path| path.is_file())
}

/// The first line that `program --version` prints.
pub fn version_of(program: &Path) -> Result<String, Error> {
    let output = output_of(program, &["--version"])?;
    Ok(output.lines().next().unwrap_or_default().to_owned())
}

/// Runs `program` to its end, and returns what it has printed.
pub fn output_of(program: &Path, arguments: &[&str]) -> Result<String, Error> {
    run(Command::new(program).args(arguments))
}

fn run(command: &mut Command) -> Result<String, Error> {
    let program = PathBuf::from(command.get_program());
    let output = match command.output() {
        Ok(output) => output,
        Err(source) => return Err(Error::Start { program, source }),
    };
    if !output.status.success() {
        let stderr = String::from_utf8_lossy(&output.stderr);
        let source = io::Error::other(stderr.trim().to_owned());
        return Err(Error::Start { program, source });
    }
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}

/// The files and folders that make up `program`.
pub fn own_files(program: &Path) -> Result<Vec<PathBuf>, Unconfinable> {
    if landlock_version().is_none() {
        return Err(Unconfinable::NoLandlock);
    }
    if is_script(program) {
        return Err(Unconfinable::Script(program.to_owned()));
    }

    let real =
        fs::canonicalize(program).map_err(|error| Unconfinable::Unresolvable(Arc::new(error)))?;
    // A program at PREFIX/bin/NAME has its libraries in PREFIX/lib.
    let prefix = real.ancestors().nth(2).unwrap_or(&real);
    let allowed = AllowedPaths {
        read: vec![prefix.join("lib"), prefix.join("lib64"), real.clone()],
        ..AllowedPaths::default()
    };
    if let Err(error) = try_confined(program, &allowed) {
        tracing::debug!(program = %program.display(), ?error, "the VMM does not run confined");
        return Err(Unconfinable::UnusualFiles(program.to_owned()));
    }
    Ok(allowed.read)
}

fn is_script(program: &Path) -> bool {
    let Ok(mut file) = fs::File::open(program) else {
        return false;
    };
    let mut start = [0; 2];
    file.read_exact(&mut start).is_ok() && start == *b"#!"
}

/// Checks that `program` can print its version with only the `allowed` paths.
#[expect(unsafe_code)]
fn try_confined(program: &Path, allowed: &AllowedPaths) -> Result<(), Error> {
    let mut command = Command::new(program);
    if let Some(rules) = Rules::new(allowed)? {
        // SAFETY: `enforce` is made for use between fork and exec.
        unsafe { command.pre_exec(move || rules.enforce()) };
    }
    run(command.arg("--version"))?;
    Ok(())
}

/// The release of the host's kernel, as `uname -r` prints it.
pub fn kernel_release() -> String {
    rustix::system::uname()
        .release()
        .to_string_lossy()
        .into_owned()
}

/// The first two numbers of the first version in `text`.
pub fn major_minor(text: &str) -> Option<(u32, u32)> {
    text.split_whitespace().find_map(|word| {
        let mut numbers = word.trim_start_matches('v').split(['.', '-']);
        let major = numbers.next()?.parse().ok()?;
        let minor = numbers.next()?.parse().ok()?;
        Some((major, minor))
    })
}

/// The `MAJOR.MINOR` of a version. Saved RAM outlasts the bug fixes within such a series.
pub fn series(version: &str) -> String {
    match major_minor(version) {
        Some((major, minor)) => format!("{major}.{minor}"),
        None => version.to_owned(),
    }
}
