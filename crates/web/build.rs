//! Builds the app with npm and Vite, and lists the result for `lib.rs` to embed.
//!
//! The build runs in a copy of the sources, so that it writes nothing into the checkout.

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use flate2::Compression;
use flate2::write::GzEncoder;

const WEB: &str = "../../web";
const SOURCES: [&str; 8] = [
    ".npmrc",
    "index.html",
    "package.json",
    "package-lock.json",
    "public",
    "src",
    "tsconfig.json",
    "vite.config.ts",
];

fn main() -> io::Result<()> {
    let out = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
    println!("cargo::rerun-if-env-changed=DORMOUSE_WEB_DIST");
    let dist = match env::var_os("DORMOUSE_WEB_DIST") {
        Some(prebuilt) => PathBuf::from(prebuilt),
        None => build_in(&out.join("web"))?,
    };

    let mut list = String::new();
    for (number, file) in files_below(&dist)?.iter().enumerate() {
        let packed = out.join(format!("{number}.gz"));
        gzip(file, &packed)?;
        let path = file.strip_prefix(&dist).map_err(io::Error::other)?;
        list += &format!("Asset {{ path: {path:?}, gzipped: include_bytes!({packed:?}) }},\n");
    }
    fs::write(out.join("assets.rs"), format!("&[{list}]"))
}

/// Builds the app in the folder `copy`, and returns the folder of the result.
fn build_in(copy: &Path) -> io::Result<PathBuf> {
    copy_sources(copy)?;

    let lock = fs::read(copy.join("package-lock.json"))?;
    let installed_lock = copy.join("node_modules/.installed-from");
    if fs::read(&installed_lock).unwrap_or_default() != lock {
        npm(copy, &["ci", "--omit=dev", "--prefer-offline"]);
        fs::write(installed_lock, lock)?;
    }
    npm(copy, &["run", "build"]);
    Ok(copy.join("dist"))
}

fn copy_sources(copy: &Path) -> io::Result<()> {
    let web = Path::new(WEB);
    for name in SOURCES {
        println!("cargo::rerun-if-changed={}", web.join(name).display());
        // This fails for a plain file, and in the first build.
        let _ = fs::remove_dir_all(copy.join(name));
        for file in files_below(&web.join(name))? {
            let to = copy.join(file.strip_prefix(web).map_err(io::Error::other)?);
            fs::create_dir_all(to.parent().unwrap_or(copy))?;
            fs::copy(&file, to)?;
        }
    }
    Ok(())
}

fn npm(folder: &Path, arguments: &[&str]) {
    let status = Command::new("npm")
        .args(arguments)
        .current_dir(folder)
        .stdout(io::stderr())
        .status();
    assert!(
        status.is_ok_and(|status| status.success()),
        "cannot build the app; that needs npm and Node.js 18 or newer"
    );
}

fn gzip(from: &Path, to: &Path) -> io::Result<()> {
    let mut encoder = GzEncoder::new(fs::File::create(to)?, Compression::best());
    encoder.write_all(&fs::read(from)?)?;
    encoder.try_finish()
}

/// The files at or below `path`, sorted.
fn files_below(path: &Path) -> io::Result<Vec<PathBuf>> {
    if !path.is_dir() {
        return Ok(vec![path.to_owned()]);
    }
    let mut files = Vec::new();
    for entry in fs::read_dir(path)? {
        files.extend(files_below(&entry?.path())?);
    }
    files.sort();
    Ok(files)
}
