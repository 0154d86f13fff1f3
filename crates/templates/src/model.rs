//! The `model` template: llama.cpp, behind a small server that can swap its model.

use std::path::Path;

use anyhow::Context;
use dormouse_sandbox::{Image, Ready, Service};

use crate::debian::{BASE, Recipe};
use crate::packages::conda_install;

/// Of the template, and of its service.
pub const NAME: &str = "model";
pub const PORT: u16 = 8080;
/// In tokens.
pub const CONTEXT: u64 = 8192;
/// Where a sandbox sees its template's weights.
pub(crate) const MOUNT: &str = "/models";

/// Debian 12 has none.
const LLAMA: &str = "llama.cpp=9222=cpu*";
const LLAMA_FOLDER: &str = "/opt/llama";
/// Libraries that come with it and that it never loads.
const UNUSED: &str = "libmkl_blacs libmkl_cdft libmkl_gf libmkl_intel_ilp64 libmkl_scalapack libmkl_sycl libmkl_tbb \
    libmkl_vml libSPIRV libglslang libshaderc libicu";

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
    about: &[LLAMA, LLAMA_FOLDER, UNUSED],
    image,
    ..BASE
};

fn image() -> Image {
    let argv = ["python3", "/opt/model/server.py", &PORT.to_string()]
        .map(Into::into)
        .into();
    let server = Service {
        name: NAME.into(),
        argv,
        user: Some("user".into()),
    };
    let env = [("MODEL_CONTEXT".into(), CONTEXT.to_string())].into();
    Image {
        env,
        offline: true,
        ..Image::serving(vec![server], Ready::Port(PORT))
    }
}

fn fetch(scratch: &Path, root: &Path) -> anyhow::Result<()> {
    let is_needed = |name: &str| {
        !UNUSED
            .split_whitespace()
            .any(|start| name.starts_with(start))
    };
    conda_install(
        scratch,
        LLAMA,
        "llama-server",
        &root.join(LLAMA_FOLDER.trim_start_matches('/')),
        LLAMA_FOLDER,
        is_needed,
    )
    .context("cannot get llama.cpp from conda-forge")
}
