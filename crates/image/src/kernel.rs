//! The distribution's cloud kernel, made ready for a microVM: unpacked for PVH, with just the modules that init loads.

use std::collections::HashMap;
use std::io;
use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use fs_err as fs;

use crate::{Cache, SUITE, tool};

/// What init needs. Their dependencies are found from them, and one that is built in is skipped.
const MODULES: [&str; 9] = [
    "virtio_mmio",
    "virtio_console",
    "virtio_blk",
    "squashfs",
    "overlay",
    "dummy",
    "nft_chain_nat",
    "nft_redir",
    "vmw_vsock_virtio_transport",
];

/// Runs with apt set up for the release, in place of an installation: no script of the package is run.
const DOWNLOAD: &str = r#"set -e; export APT_CONFIG="$MMDEBSTRAP_APT_CONFIG"; cd "$HOME"
package=$(apt-cache --no-all-versions show linux-image-cloud-amd64 | sed -n 's/^Depends: \(linux-image-[^ ,]*\).*/\1/p')
apt-get -q download "$package"
dpkg-deb -x "$package"_*.deb package"#;

/// A folder that holds `vmlinux`, and `modules/` named in the order of loading.
#[derive(Debug, Clone)]
pub struct Kernel(PathBuf);

impl Kernel {
    /// The kernel in `folder`, which is filled from the cache or from Debian if it is not there. One that lacks vsock
    /// is replaced only if that is needed, so that a home goes on working with no network.
    pub fn ensure(folder: &Path, cache: &Cache, needs_vsock: bool) -> anyhow::Result<Self> {
        let is_vsock =
            |module: &PathBuf| module.file_name().is_some_and(|name| name.to_string_lossy().contains("vsock"));
        if !Self(folder.to_owned()).modules().is_ok_and(|modules| !needs_vsock || modules.iter().any(is_vsock)) {
            let recipe = format!("1 {SUITE} {MODULES:?} {DOWNLOAD}");
            let packed = cache.get("kernel", &recipe, false, fetch).context("cannot fetch Debian's cloud kernel")?;
            let staging = tempfile::tempdir_in(folder.parent().context("the kernel needs a folder")?)?;
            tar::Archive::new(fs::File::open(packed.path)?).unpack(staging.path()).map_err(io_cause)?;
            let kernel = Self(staging.path().to_owned());
            for file in kernel.modules()?.into_iter().chain([kernel.image()]) {
                fs::File::open(file)?.sync_all()?;
            }
            let replaced = tempfile::tempdir_in(staging.path().parent().unwrap_or(folder))?;
            let _ = fs::rename(folder, replaced.path()); // There may be none.
            fs::rename(staging.path(), folder)?;
        }
        Ok(Self(folder.to_owned()))
    }

    pub fn image(&self) -> PathBuf {
        self.0.join("vmlinux")
    }

    pub fn modules(&self) -> io::Result<Vec<PathBuf>> {
        let mut paths =
            fs::read_dir(self.0.join("modules"))?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
        paths.sort();
        Ok(paths)
    }
}

fn io_cause(error: io::Error) -> anyhow::Error {
    anyhow::Error::new(error).context("cannot unpack the kernel")
}

fn fetch(scratch: &Path, out: &Path) -> anyhow::Result<()> {
    let mut command = tool::command("mmdebstrap", scratch)?;
    command.args(["--mode=chrootless", "--variant=extract", "--architectures=amd64", "--skip=check/chrootless"]);
    tool::run(command.arg(format!("--extract-hook={DOWNLOAD}")).args([SUITE, "/dev/null"]))?;

    let mut files = HashMap::new();
    index(&scratch.join("package"), &mut files)?;
    let image = files.iter().find(|(name, _)| name.starts_with("vmlinuz")).context("the package holds no kernel")?.1;
    let built_in = fs::read_to_string(files.get("modules.builtin").context("the package lists no built-in modules")?)?;

    let mut archive = tar::Builder::new(fs::File::create(out)?);
    let mut add = |name: &str, bytes: &[u8]| {
        let mut header = tar::Header::new_gnu();
        header.set_mode(0o644);
        header.set_size(bytes.len() as u64);
        archive.append_data(&mut header, name, bytes)
    };
    add("vmlinux", &unpack_bzimage(&fs::read(image)?)?)?;
    let mut ordered = Vec::new();
    for name in MODULES.iter().filter(|name| !built_in.replace('-', "_").contains(&format!("/{name}.ko"))) {
        order(name, &files, &mut ordered)?;
    }
    for (number, (name, bytes)) in ordered.iter().enumerate() {
        add(&format!("modules/{number:02}-{name}.ko"), bytes)?;
    }
    Ok(archive.finish()?)
}

fn index(folder: &Path, files: &mut HashMap<String, PathBuf>) -> io::Result<()> {
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        if entry.file_type()?.is_dir() {
            index(&entry.path(), files)?;
        } else {
            files.insert(entry.file_name().to_string_lossy().replace('-', "_"), entry.path());
        }
    }
    Ok(())
}

/// Adds the module after those that it depends on. The package has no `modules.dep`, but each module lists them.
fn order(name: &str, files: &HashMap<String, PathBuf>, ordered: &mut Vec<(String, Vec<u8>)>) -> anyhow::Result<()> {
    let name = name.replace('-', "_");
    if ordered.iter().any(|(done, _)| *done == name) {
        return Ok(());
    }
    let bytes =
        fs::read(files.get(&format!("{name}.ko")).with_context(|| format!("the kernel has no module {name}"))?)?;
    let depends = bytes.split(|&byte| byte == 0).find_map(|field| field.strip_prefix(b"depends=")).unwrap_or_default();
    for needed in str::from_utf8(depends)?.split(',').filter(|needed| !needed.is_empty()) {
        order(needed, files, ordered)?;
    }
    ordered.push((name, bytes));
    Ok(())
}

/// The ELF kernel inside a bzImage. Booting that directly skips the firmware and the decompressor.
fn unpack_bzimage(image: &[u8]) -> anyhow::Result<Vec<u8>> {
    const LZ4_LEGACY: [u8; 4] = [0x02, 0x21, 0x4C, 0x18];
    const LZ4_BLOCK: usize = 8 << 20;
    let number = |bytes: &[u8], at: usize| Some(u32::from_le_bytes(*bytes.get(at..)?.first_chunk()?) as usize);
    // The x86 boot protocol: the payload's place is given relative to the end of the set-up sectors.
    let payload = || {
        let start = (usize::from(*image.get(0x1F1)?) + 1) * 512 + number(image, 0x248)?;
        image.get(start..start + number(image, 0x24C)?).filter(|_| image.get(0x202..0x206) == Some(b"HdrS"))
    };
    let Some(mut rest) = payload().context("the kernel is not a bzImage")?.strip_prefix(&LZ4_LEGACY) else {
        bail!("the kernel is not compressed with LZ4");
    };
    let mut elf = Vec::new();
    // The last four bytes are the unpacked size.
    while rest.len() > 4 {
        let block = number(rest, 0).and_then(|length| rest.get(4..4 + length)).context("the kernel is cut short")?;
        elf.extend(lz4_flex::block::decompress(block, LZ4_BLOCK)?);
        rest = &rest[4 + block.len()..];
    }
    ensure!(elf.starts_with(b"\x7fELF") && number(rest, 0) == Some(elf.len()), "the kernel is damaged");
    Ok(elf)
}
