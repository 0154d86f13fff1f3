//! The `model` template: llama.cpp, behind a small server that can swap its model.

use std::path::Path;

use anyhow::Context;
use dormouse_sandbox::{Image, Ready, Service};

use crate::debian::{BASE, Recipe};
use crate::packages::CondaProgram;

/// The name of the template, and of its service.
pub const NAME: &str = "model";
/// The port on which the guest serves the model's API.
pub const PORT: u16 = 8080;
/// The size of the model's context, in tokens.
pub const CONTEXT: u64 = 8192;
/// Where a sandbox sees its template's weights.
pub(crate) const MOUNT: &str = "/models";

/// conda-forge's build of llama.cpp. Debian 12 has none.
const LLAMA_PACKAGE: &str = "llama.cpp=9222=cpu*";
const LLAMA_FOLDER: &str = "/opt/llama";
/// The starts of the names of libraries that come with llama.cpp, and that it never loads.
const UNUSED_LIBRARIES: &str = "libmkl_blacs libmkl_cdft libmkl_gf libmkl_intel_ilp64 \
    libmkl_scalapack libmkl_sycl libmkl_tbb libmkl_vml libSPIRV libglslang libshaderc libicu";

pub(crate) const RECIPE: Recipe = Recipe {
    name: NAME,
    setup: "chmod 755 /opt/llama/bin/llama-server && install -d -o user -g user /var/lib/model\n",
    files: &[
        (
            "opt/model/server.py",
            include_str!("../../../recipes/model/server.py"),
        ),
        (
            "opt/model/engines.py",
            include_str!("../../../recipes/model/engines.py"),
        ),
    ],
    fetch,
    fetch_inputs: &[LLAMA_PACKAGE, LLAMA_FOLDER, UNUSED_LIBRARIES],
    image,
    ..BASE
};

fn image() -> Image {
    let server = Service {
        name: NAME.into(),
        argv: vec![
            "python3".into(),
            "/opt/model/server.py".into(),
            PORT.to_string(),
        ],
        user: Some("user".into()),
    };
    Image {
        env: [("MODEL_CONTEXT".into(), CONTEXT.to_string())].into(),
        offline: true,
        ..Image::serving(vec![server], Ready::Port(PORT))
    }
}

fn fetch(scratch: &Path, root: &Path) -> anyhow::Result<()> {
    let llama = CondaProgram {
        package: LLAMA_PACKAGE,
        program: "llama-server",
        mount: LLAMA_FOLDER,
        needs_library: is_used_library,
    };
    let folder = root.join(LLAMA_FOLDER.trim_start_matches('/'));
    llama
        .install(scratch, &folder)
        .context("cannot get llama.cpp from conda-forge")
}

fn is_used_library(name: &str) -> bool {
    !UNUSED_LIBRARIES
        .split_whitespace()
        .any(|start| name.starts_with(start))
}
