//! Debian's cloud kernel, made ready for a microVM: unpacked, with just the modules that guests
//! have a use for.

use std::collections::HashMap;
use std::io;
use std::path::{Path, PathBuf};

use anyhow::Context;
use dormouse_arch::Arch;
use fs_err as fs;

use super::{KernelFile, MODULES, OPTIONAL, bzimage, download_package, pack};
use crate::SUITE;

/// The modules that init needs. Their dependencies are added, and one that is built in is skipped.
const BOOT_MODULES: &str = "virtio_mmio virtio_console virtio_blk ext4 squashfs overlay \
    nft_chain_nat nft_redir veth vmw_vsock_virtio_transport virtio_balloon dm_multipath \
    dm_round_robin";
/// The modules for Docker's bridges and its iptables, which would slow every boot.
const ON_DEMAND_MODULES: &str = "bridge br_netfilter dummy nft_fib_ipv4 nft_compat nft_ct nft_nat \
    nft_masq nf_conntrack_netlink xt_addrtype xt_comment xt_conntrack xt_mark xt_MASQUERADE \
    xt_multiport xt_nat xt_tcpudp";

/// A shell word that expands to the name of the newest kernel's package.
fn package_name() -> String {
    let metapackage = format!("linux-image-cloud-{}", Arch::guest().debian());
    let print_dependency = r"sed -n 's/^Depends: \(linux-image-[^ ,]*\).*/\1/p'";
    format!("$(apt-cache --no-all-versions show {metapackage} | {print_dependency})")
}

/// The text by which the cache knows this kernel.
pub fn recipe() -> String {
    let package = package_name();
    format!("2 {SUITE} {BOOT_MODULES} {ON_DEMAND_MODULES} {package}")
}

/// Downloads the kernel, and packs it into the file `out`.
pub fn fetch(scratch: &Path, out: &Path) -> anyhow::Result<()> {
    download_package(scratch, &package_name())?;
    let mut paths = HashMap::new();
    index_files(&scratch.join("package"), &mut paths)?;
    let image = read_image(&paths)?;
    let package = Package::new(paths)?;

    let at_boot = package.load_order(BOOT_MODULES)?;
    let mut files = Vec::new();
    for (number, module) in at_boot.iter().enumerate() {
        files.push(KernelFile {
            name: format!("{MODULES}/{number:02}-{module}.ko"),
            content: package.read_module(module)?,
        });
    }
    files.extend(on_demand_files(&package, &at_boot)?);
    pack(out, image, files)
}

/// The files of the folder [`OPTIONAL`]: the modules that are not loaded `at_boot`, and the index.
fn on_demand_files(package: &Package, at_boot: &[String]) -> anyhow::Result<Vec<KernelFile>> {
    let mut files = Vec::new();
    let mut index = String::new();
    for module in package.load_order(ON_DEMAND_MODULES)? {
        if at_boot.contains(&module) {
            continue;
        }
        // Nothing asks the kernel for a bridge's filter, and Docker's `modprobe` has no modules to
        // look in. So the filter, which depends on the bridge, is loaded whenever the bridge is.
        let wanted = match module.as_str() {
            "bridge" => "br_netfilter",
            other => other,
        };
        let mut to_load = package.load_order(wanted)?;
        to_load.retain(|needed| !at_boot.contains(needed));
        let to_load = to_load.join(" ");

        let content = package.read_module(&module)?;
        for alias in module_info(&content, "alias=") {
            index.push_str(&format!("{alias} {to_load}\n"));
        }
        index.push_str(&format!("{module} {to_load}\n"));
        let name = format!("{OPTIONAL}/{module}");
        files.push(KernelFile { name, content });
    }
    files.push(KernelFile {
        name: format!("{OPTIONAL}/index"),
        content: index.into_bytes(),
    });
    Ok(files)
}

/// In the name of a module, the kernel takes `-` and `_` for the same.
fn normalise(name: &str) -> String {
    name.replace('-', "_")
}

/// Adds each file at any depth in `folder` to `paths`, by its normalised name.
fn index_files(folder: &Path, paths: &mut HashMap<String, PathBuf>) -> io::Result<()> {
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        if entry.file_type()?.is_dir() {
            index_files(&entry.path(), paths)?;
        } else {
            let name = normalise(&entry.file_name().to_string_lossy());
            paths.insert(name, entry.path());
        }
    }
    Ok(())
}

/// The kernel itself, in the form that a VMM boots.
fn read_image(paths: &HashMap<String, PathBuf>) -> anyhow::Result<Vec<u8>> {
    let (_, path) = paths
        .iter()
        .find(|(name, _)| name.starts_with("vmlinuz"))
        .context("the package holds no kernel")?;
    let image = fs::read(path)?;
    match Arch::guest() {
        Arch::X86_64 => bzimage::extract_elf(&image),
        Arch::Arm64 => Ok(image),
    }
}

/// The values that a module gives for `key`, such as `depends=`. The package has no `modules.dep`.
fn module_info<'a>(module: &'a [u8], key: &'a str) -> impl Iterator<Item = &'a str> {
    module
        .split(|&byte| byte == 0)
        .filter_map(move |field| field.strip_prefix(key.as_bytes()))
        .filter_map(|value| str::from_utf8(value).ok())
}

/// The kernel's package, unpacked.
struct Package {
    /// Each file's path, by its normalised name.
    paths: HashMap<String, PathBuf>,
    /// The text of `modules.builtin`, normalised.
    built_in: String,
}

impl Package {
    fn new(paths: HashMap<String, PathBuf>) -> anyhow::Result<Self> {
        let list = paths.get("modules.builtin");
        let list = list.context("the package lists no built-in modules")?;
        let built_in = normalise(&fs::read_to_string(list)?);
        Ok(Self { paths, built_in })
    }

    fn read_module(&self, name: &str) -> anyhow::Result<Vec<u8>> {
        let path = self.paths.get(&format!("{name}.ko"));
        let path = path.with_context(|| format!("the kernel has no module {name}"))?;
        Ok(fs::read(path)?)
    }

    /// The modules that `names` lists and their dependencies, each after those that it depends on.
    fn load_order(&self, names: &str) -> anyhow::Result<Vec<String>> {
        let mut order = Vec::new();
        for name in names.split_whitespace() {
            self.add_with_dependencies(name, &mut order)?;
        }
        Ok(order)
    }

    fn add_with_dependencies(&self, name: &str, order: &mut Vec<String>) -> anyhow::Result<()> {
        let name = normalise(name);
        let is_built_in = self.built_in.contains(&format!("/{name}.ko"));
        if is_built_in || order.contains(&name) {
            return Ok(());
        }

        let module = self.read_module(&name)?;
        let dependencies = module_info(&module, "depends=").flat_map(|list| list.split(','));
        for dependency in dependencies {
            if !dependency.is_empty() {
                self.add_with_dependencies(dependency, order)?;
            }
        }
        order.push(name);
        Ok(())
    }
}
