//! Debian's cloud kernel, made ready for a microVM: unpacked, with just the modules that guests have a use for.

use std::collections::HashMap;
use std::io;
use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use dormouse_arch::Arch;
use fs_err as fs;

use super::{MODULES, OPTIONAL};
use crate::SUITE;

/// What init needs. Their dependencies are found from them, and one that is built in is skipped.
const AT_BOOT: &str = "virtio_mmio virtio_console virtio_blk ext4 squashfs overlay nft_chain_nat nft_redir \
    veth vmw_vsock_virtio_transport virtio_balloon dm_multipath dm_round_robin";
/// Docker's bridges and its iptables, which would slow every boot.
const ON_DEMAND: &str = "bridge br_netfilter dummy nft_fib_ipv4 nft_compat nft_ct nft_nat nft_masq \
    nf_conntrack_netlink xt_addrtype xt_comment xt_conntrack xt_mark xt_MASQUERADE xt_multiport xt_nat xt_tcpudp";

fn package() -> String {
    let latest = format!("linux-image-cloud-{}", Arch::guest().debian());
    format!(
        r"$(apt-cache --no-all-versions show {latest} | sed -n 's/^Depends: \(linux-image-[^ ,]*\).*/\1/p')"
    )
}

pub fn recipe() -> String {
    format!("2 {SUITE} {AT_BOOT} {ON_DEMAND} {}", package())
}

/// The package's files, by name.
struct Package {
    files: HashMap<String, PathBuf>,
    built_in: String,
}

pub fn fetch(scratch: &Path, out: &Path) -> anyhow::Result<()> {
    super::download(scratch, &package())?;
    let mut files = HashMap::new();
    index(&scratch.join("package"), &mut files)?;
    let image = files
        .iter()
        .find(|(name, _)| name.starts_with("vmlinuz"))
        .context("the package holds no kernel")?
        .1;
    let image = match Arch::guest() {
        Arch::X86_64 => unpack_bzimage(&fs::read(image)?)?,
        Arch::Arm64 => fs::read(image)?,
    };
    let built_in = fs::read_to_string(
        files
            .get("modules.builtin")
            .context("the package lists no built-in modules")?,
    )?;
    let package = Package {
        files,
        built_in: built_in.replace('-', "_"),
    };

    let (at_boot, mut packed, mut lines) = (package.ordered(AT_BOOT)?, Vec::new(), String::new());
    for (number, name) in at_boot.iter().enumerate() {
        packed.push((
            format!("{MODULES}/{number:02}-{name}.ko"),
            package.read(name)?,
        ));
    }
    let is_later = |name: &String| !at_boot.contains(name);
    for name in package.ordered(ON_DEMAND)?.into_iter().filter(is_later) {
        // Nothing asks the kernel for a bridge's filter, and Docker's `modprobe` has no modules to look in.
        let needed = package.ordered(if name == "bridge" {
            "br_netfilter"
        } else {
            &name
        })?;
        let (needed, bytes) = (
            needed
                .into_iter()
                .filter(is_later)
                .collect::<Vec<_>>()
                .join(" "),
            package.read(&name)?,
        );
        lines.extend(
            fields(&bytes, "alias=")
                .chain([&*name])
                .map(|alias| format!("{alias} {needed}\n")),
        );
        packed.push((format!("{OPTIONAL}/{name}"), bytes));
    }
    packed.push((format!("{OPTIONAL}/index"), lines.into()));
    super::pack(out, image, packed)
}

fn index(folder: &Path, files: &mut HashMap<String, PathBuf>) -> io::Result<()> {
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        if entry.file_type()?.is_dir() {
            index(&entry.path(), files)?;
        } else {
            files.insert(
                entry.file_name().to_string_lossy().replace('-', "_"),
                entry.path(),
            );
        }
    }
    Ok(())
}

/// What a module says of itself. The package has no `modules.dep`.
fn fields<'a>(module: &'a [u8], key: &'a str) -> impl Iterator<Item = &'a str> {
    module
        .split(|&byte| byte == 0)
        .filter_map(move |field| str::from_utf8(field.strip_prefix(key.as_bytes())?).ok())
}

impl Package {
    fn read(&self, name: &str) -> anyhow::Result<Vec<u8>> {
        Ok(fs::read(
            self.files
                .get(&format!("{name}.ko"))
                .with_context(|| format!("the kernel has no module {name}"))?,
        )?)
    }

    /// These modules, each after those that it depends on.
    fn ordered(&self, names: &str) -> anyhow::Result<Vec<String>> {
        let mut ordered = Vec::new();
        names
            .split_whitespace()
            .try_for_each(|name| self.order(name, &mut ordered))
            .map(|()| ordered)
    }

    fn order(&self, name: &str, ordered: &mut Vec<String>) -> anyhow::Result<()> {
        let name = name.replace('-', "_");
        if ordered.contains(&name) || self.built_in.contains(&format!("/{name}.ko")) {
            return Ok(());
        }
        let bytes = self.read(&name)?;
        for needed in fields(&bytes, "depends=")
            .flat_map(|all| all.split(','))
            .filter(|needed| !needed.is_empty())
        {
            self.order(needed, ordered)?;
        }
        ordered.push(name);
        Ok(())
    }
}

/// The ELF kernel inside a bzImage. Booting that directly skips the firmware and the decompressor.
fn unpack_bzimage(image: &[u8]) -> anyhow::Result<Vec<u8>> {
    const LZ4_LEGACY: [u8; 4] = [0x02, 0x21, 0x4C, 0x18];
    const LZ4_BLOCK: usize = 8 << 20;
    let number = |bytes: &[u8], at: usize| {
        Some(u32::from_le_bytes(*bytes.get(at..)?.first_chunk()?) as usize)
    };
    // The x86 boot protocol: the payload's place is given relative to the end of the set-up sectors.
    let payload = || {
        let start = (usize::from(*image.get(0x1F1)?) + 1) * 512 + number(image, 0x248)?;
        image
            .get(start..start + number(image, 0x24C)?)
            .filter(|_| image.get(0x202..0x206) == Some(b"HdrS"))
    };
    let Some(mut rest) = payload()
        .context("the kernel is not a bzImage")?
        .strip_prefix(&LZ4_LEGACY)
    else {
        bail!("the kernel is not compressed with LZ4");
    };
    let mut elf = Vec::new();
    // The last four bytes are the unpacked size.
    while rest.len() > 4 {
        let block = number(rest, 0)
            .and_then(|length| rest.get(4..4 + length))
            .context("the kernel is cut short")?;
        elf.extend(lz4_flex::block::decompress(block, LZ4_BLOCK)?);
        rest = &rest[4 + block.len()..];
    }
    ensure!(
        elf.starts_with(b"\x7fELF") && number(rest, 0) == Some(elf.len()),
        "the kernel is damaged"
    );
    Ok(elf)
}
