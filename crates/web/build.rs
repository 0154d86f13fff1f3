//! Builds the app with npm and Vite, in a copy of its sources, and lists the result for `lib.rs` to embed.

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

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
    let dist = env::var_os("DORMOUSE_WEB_DIST")
        .map_or_else(|| build(&out.join("web")), |dist| Ok(dist.into()))?;
    let mut list = String::new();
    for (number, file) in files_below(&dist)?.iter().enumerate() {
        let (packed, path) = (
            out.join(format!("{number}.gz")),
            file.strip_prefix(&dist).map_err(io::Error::other)?,
        );
        let mut encoder =
            flate2::write::GzEncoder::new(fs::File::create(&packed)?, flate2::Compression::best());
        encoder
            .write_all(&fs::read(file)?)
            .and_then(|()| encoder.try_finish())?;
        list += &format!("Asset {{ path: {path:?}, gzipped: include_bytes!({packed:?}) }},\n");
    }
    fs::write(out.join("assets.rs"), format!("&[{list}]"))
}

fn files_below(path: &Path) -> io::Result<Vec<PathBuf>> {
    if !path.is_dir() {
        return Ok(vec![path.to_owned()]);
    }
    let inside = fs::read_dir(path)?.map(|entry| files_below(&entry?.path()));
    let mut files = inside.collect::<io::Result<Vec<_>>>()?.concat();
    files.sort();
    Ok(files)
}

fn build(copy: &Path) -> io::Result<PathBuf> {
    let web = Path::new("../../web");
    for name in SOURCES {
        println!("cargo::rerun-if-changed={}", web.join(name).display());
        let _ = fs::remove_dir_all(copy.join(name)); // It is a file, or this is the first build.
        for file in files_below(&web.join(name))? {
            let to = copy.join(file.strip_prefix(web).map_err(io::Error::other)?);
            fs::create_dir_all(to.parent().unwrap_or(copy)).and_then(|()| fs::copy(&file, to))?;
        }
    }
    let npm = |arguments: &[&str]| {
        let ran = Command::new("npm")
            .args(arguments)
            .current_dir(copy)
            .stdout(io::stderr())
            .status();
        assert!(
            ran.is_ok_and(|status| status.success()),
            "cannot build the app; that needs npm and Node.js 18 or newer"
        );
    };
    let (lock, installed) = (
        fs::read(copy.join("package-lock.json"))?,
        copy.join("node_modules/.installed-from"),
    );
    if fs::read(&installed).ok().as_ref() != Some(&lock) {
        npm(&["ci", "--omit=dev", "--prefer-offline"]);
        fs::write(installed, lock)?;
    }
    npm(&["run", "build"]);
    Ok(copy.join("dist"))
}
